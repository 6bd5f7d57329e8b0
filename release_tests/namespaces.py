"""Hosts made of Linux namespaces, on a network that reaches nothing else.

```text
head, 10.77.0.1: the outer namespaces, with the bridge and the driver
 |- store, 10.77.0.2     each with its own network, processes, /tmp, /dev/shm and host name
 |- host3, 10.77.0.3
 `- ...
```

When the first process of a PID namespace ends, the kernel ends all others, those of inner namespaces
too. So nothing outlives the command, and nothing needs cleaning up. Only the code on the disk is shared.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from devtools.loopback import ROOT

HEAD = "10.77.0.1"
_BRIDGE = "bridge0"
_NAMESPACES = ["--net", "--mount", "--uts", "--ipc"]
_UNSHARE = ["unshare", *_NAMESPACES, "--pid", "--fork", "--kill-child", "--mount-proc"]
# The first process inherits every orphan, and a shell that waits for a command reaps them.
_INIT = ["bash", "-c", '"$@"; exit $?', "init"]


def in_new_namespaces(command: Sequence[str]) -> list[str]:
    """A command that runs `command` in namespaces of its own, which end when their caller does."""
    as_root = []
    if os.geteuid() != 0:
        as_root = ["--user", "--map-root-user"]
    return ["setpriv", "--pdeathsig", "KILL", *_UNSHARE, *as_root, *_INIT, *command]


def why_not_allowed() -> str | None:
    """What keeps this machine from making hosts, or None if it can."""
    if sys.platform != "linux":
        return "this is not Linux"
    for program in ("setpriv", "unshare", "nsenter", "ip"):
        if shutil.which(program) is None:
            return f"the program {program} is missing"
    trial = "ip link add type bridge && ip link add type veth && mount -t tmpfs tmpfs /dev/shm"
    done = subprocess.run(in_new_namespaces(["sh", "-c", trial]), capture_output=True, text=True)
    if done.returncode != 0:
        return done.stderr.strip()
    return None


def become_head(kept: Sequence[Path] = ()) -> None:
    """Sets up the outer namespaces. The folders in `kept` stay visible, even under /tmp."""
    _become_host("head", kept)
    _run("ip", "link", "add", _BRIDGE, "address", "02:00:00:00:00:01", "type", "bridge")
    _run("ip", "address", "add", f"{HEAD}/24", "dev", _BRIDGE)
    _run("ip", "link", "set", _BRIDGE, "up")


class Host:
    """A machine on the head's bridge. Its address ends in `number`."""

    def __init__(self, name: str, number: int) -> None:
        self.name = name
        self.address = f"10.77.0.{number}"
        self._port = f"port{number}"
        command = [*_UNSHARE, *_INIT, sys.executable, "-m", __name__, name]
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        with self._process.stdout as said:
            if said.readline() != b"ready\n":
                raise RuntimeError(f"The namespaces of {name} could not be set up.")
        peer = ["peer", "name", "eth0", "netns", str(self._process.pid)]
        _run("ip", "link", "add", self._port, "type", "veth", *peer)
        _run("ip", "link", "set", self._port, "master", _BRIDGE, "up")
        _run(*self.launcher(), "ip", "address", "add", f"{self.address}/24", "dev", "eth0")
        _run(*self.launcher(), "ip", "link", "set", "eth0", "up")

    def start(
        self, command: Sequence[str], variables: Mapping[str, str] | None = None, **options: object
    ) -> subprocess.Popen:
        """Starts a program on this host, in its /tmp. The `options` are those of `Popen`."""
        environment = {**os.environ, **(variables or {})}
        return subprocess.Popen(
            [*self.launcher(), *command], env=environment, stdin=subprocess.DEVNULL, **options
        )

    def cut_link(self) -> None:
        """Pulls the cable. The host's programs go on, and no peer is told."""
        _run("ip", "link", "set", self._port, "down")

    def kill(self) -> None:
        """Ends all of the host's programs at once, as `kill -9` would, and its disk goes with them."""
        self._process.kill()
        self._process.wait()

    def launcher(self) -> list[str]:
        """The start of a command line that runs the rest on this host."""
        pid = self._process.pid
        processes = f"--pid=/proc/{pid}/ns/pid_for_children"
        return ["nsenter", f"--target={pid}", *_NAMESPACES, processes, "env", "--chdir=/tmp"]


def _become_host(name: str, kept: Sequence[Path] = ()) -> None:
    socket.sethostname(name)
    _run("ip", "link", "set", "lo", "up")
    _mount_empty_tmp([ROOT, Path(sys.prefix), Path(sys.base_prefix), *kept])
    _run("mount", "-t", "tmpfs", "tmpfs", "/dev/shm")
    # Names come from this file alone, so no program asks a name server.
    _cover("/etc/hosts", f"127.0.0.1 localhost {name}\n")
    _cover("/etc/resolv.conf", "nameserver 127.0.0.1\n")


def _mount_empty_tmp(kept: Sequence[Path]) -> None:
    """The new /tmp is put together elsewhere, while the folders to keep can still be reached."""
    new = Path("/dev/shm")
    _run("mount", "-t", "tmpfs", "tmpfs", str(new))
    for folder in sorted({folder for folder in kept if folder.is_relative_to("/tmp")}):
        target = new / folder.relative_to("/tmp")
        if not target.exists():  # It does if a folder above it is kept.
            target.mkdir(parents=True)
            _run("mount", "--bind", str(folder), str(target))
    _run("mount", "--move", str(new), "/tmp")


def _cover(path: str, text: str) -> None:
    """Gives a file another content, in this mount namespace alone."""
    if os.path.exists(path):
        copy = Path("/tmp", f".{Path(path).name}")
        copy.write_text(text)
        _run("mount", "--bind", str(copy), path)


def _run(*command: str) -> None:
    subprocess.run(command, check=True)


if __name__ == "__main__":  # A host's first program. The host lives as long as this does.
    _become_host(sys.argv[1])
    print("ready", flush=True)
    signal.pause()
