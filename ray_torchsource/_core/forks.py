"""What a forked worker cannot use, and what it has to stop sharing with the other processes."""

import contextlib
import os
import socket
import stat
from collections.abc import Iterator

import torch

from ray_torchsource._core.device import GPU_TYPES
from ray_torchsource._core.held import held
from ray_torchsource._core.tree import is_dense

_DESCRIPTORS = "/proc/self/fd"


def holds_gpu_memory(dataset: object) -> bool:
    """Whether it has tensors on a GPU, or pinned ones. A fork may crash on either, rather than raise.

    A model's do not count, since a dataset often holds one only for its tokenizer or its settings.
    """
    for _, value, _ in held(dataset, stop_at=lambda value: issubclass(type(value), torch.nn.Module)):
        if issubclass(type(value), torch.Tensor) and (value.device.type in GPU_TYPES or _is_pinned(value)):
            return True
    return False


def _is_pinned(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and tensor.is_pinned()


def _inherited() -> Iterator[tuple[int, os.stat_result]]:
    """The open descriptors, without the standard streams and their duplicates. None outside Linux."""
    found = {}
    for name in os.listdir(_DESCRIPTORS) if os.path.isdir(_DESCRIPTORS) else ():
        with contextlib.suppress(OSError):  # One was the listing's own.
            found[int(name)] = os.fstat(int(name))
    standard = [found[descriptor] for descriptor in range(3) if descriptor in found]
    for descriptor, status in found.items():
        if not any(os.path.samestat(status, stream) for stream in standard):
            yield descriptor, status


def reopen_files() -> None:
    """Gives this process its own offset in each file that is open for reading.

    After a fork all processes share one, so a seek in one moves the next read of the others.
    """
    import fcntl  # Windows has none, and no fork.

    for descriptor, status in _inherited():
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        if not stat.S_ISREG(status.st_mode) or flags & os.O_ACCMODE == os.O_WRONLY or flags & os.O_PATH:
            continue
        # Only the flags of its use: those of its creation, such as O_TMPFILE, are reported too.
        kept = flags & (os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_DIRECT)
        try:
            own = os.open(f"{_DESCRIPTORS}/{descriptor}", kept)
        except OSError:
            # It can no longer be opened. Reading it must fail, rather than give another sample's bytes.
            own = os.open(os.devnull, os.O_WRONLY)
        with contextlib.suppress(OSError):  # Some special files have no offset.
            os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        _replace(descriptor, own)


def cut_connections(port: int | None = None) -> None:
    """Makes each connection to a server look closed in this process, and leaves it open in the others.

    Processes that share one would read each other's answers. Most clients connect anew, and the others raise.
    With `port`, only those to that port are cut.
    """
    for descriptor, status in _inherited():
        if stat.S_ISSOCK(status.st_mode) and _leads_to_a_server(descriptor, port):
            ours, theirs = socket.socketpair()
            theirs.close()
            _replace(descriptor, ours.detach())


def _leads_to_a_server(descriptor: int, port: int | None) -> bool:
    """Unlike a pair of sockets, which `multiprocessing` makes for processes to share."""
    try:
        # With this type, Python leaves the socket's blocking mode alone, which all processes share.
        connection = socket.socket(fileno=descriptor, type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    except OSError:
        return False
    try:
        is_stream = connection.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM
        server = connection.getpeername()
        return is_stream and bool(server) and (port is None or server[1:2] == (port,))
    except OSError:
        return False
    finally:
        connection.detach()


def _replace(descriptor: int, own: int) -> None:
    os.dup2(own, descriptor, inheritable=os.get_inheritable(descriptor))
    os.close(own)
