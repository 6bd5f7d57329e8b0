"""The global generators and those that a dataset holds: seeding them, watching them, setting them aside.

Saved loader states replay what was drawn under these seeds, so a seed's numbers never change.
"""

import contextlib
import pickle
import random
import struct
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.random import get_bit_generator, set_bit_generator  # type: ignore[attr-defined]

from ray_torchsource._core.held import held
from ray_torchsource._core.permutation import mix
from ray_torchsource._core.system import at_fork

# A mark of NumPy's global generator has two parts. Loader states hold them, so they never change.
_TWISTER = struct.Struct("=624Ii")  # The words of the Mersenne Twister, and its position in them.
_SPARE_NORMAL = struct.Struct("=i4xd")  # Whether the second of a pair of normal draws is left, and its value.
_DECOY_SEED = mix(0, 1)  # No dataset's own seed.


class Generator(NamedTuple):
    """A random generator of Python, NumPy or torch, behind one interface."""

    source: Any  # The generator itself.
    seed: Callable[[int], object]
    mark: Callable[[], object]  # Gives an equal value until something draws.
    restore: Callable[[Any], object]  # Goes back to a mark.


def _numpy_key(seed: int) -> tuple[int, int, int]:
    # Without the third word, NumPy would draw the very numbers that `random` draws.
    return seed & 0xFFFFFFFF, seed >> 32, 1


def _numpy_mark() -> Any:
    state: Any = np.random.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":  # The user has put in another kind.
        return pickle.dumps(state)
    twister = state["state"]["key"].tobytes() + struct.pack("=i", state["state"]["pos"])
    return twister, _SPARE_NORMAL.pack(state["has_gauss"], state["gauss"])


def _restore_numpy(mark: Any) -> None:
    if isinstance(mark, bytes):
        np.random.set_state(pickle.loads(mark))
        return
    *words, position = _TWISTER.unpack(mark[0])
    has_spare, spare = _SPARE_NORMAL.unpack(mark[1])
    state = {"key": words, "pos": position}  # NumPy takes a list far quicker than an array.
    np.random.set_state({"bit_generator": "MT19937", "state": state, "has_gauss": has_spare, "gauss": spare})


def _of_torch(generator: torch.Generator, seed: Callable[[int], object]) -> Generator:
    return Generator(
        generator,
        seed,
        lambda: generator.get_state().numpy().tobytes(),
        lambda mark: generator.set_state(torch.frombuffer(bytearray(mark), dtype=torch.uint8)),
    )


# The objects behind the functions of `random` and `numpy.random`.
_PYTHONS = random.random.__self__  # type: ignore[attr-defined]
_NUMPYS = np.random.rand.__self__  # type: ignore[attr-defined]
GENERATORS = {
    "random": Generator(_PYTHONS, random.seed, random.getstate, random.setstate),
    "numpy": Generator(_NUMPYS, lambda seed: np.random.seed(_numpy_key(seed)), _numpy_mark, _restore_numpy),
    "torch": _of_torch(torch.default_generator, torch.default_generator.manual_seed),
}
Generators = dict[str, Generator]
# These seed their own generators, so that their shuffles agree between shards.
_SEED_THEMSELVES = ("torch.utils.data.datapipes.", "torchdata.", "datasets.", "webdataset.", "tempfile")


def held_generators(dataset: object, *, stop_at: Callable[[Any], bool] | None = None) -> dict[str, Generator]:
    """The generators in a dataset or its transforms, by their paths. Each makes its own of one seed."""
    found = {}
    for path, value, holder in held(dataset, stop_at=stop_at):
        generator = as_generator(value, zlib.crc32(path.encode()))
        if generator and not type(holder).__module__.startswith(_SEED_THEMSELVES):
            found[path] = generator
    return found


def all_generators(dataset: object) -> dict[str, Generator]:
    return GENERATORS | held_generators(dataset)


def as_generator(value: Any, salt: int) -> Generator | None:
    """None for anything but a generator of the user's own. `salt` makes its seeds differ from another's."""
    kind = type(value)
    if any(value is generator.source for generator in GENERATORS.values()):
        return None
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return Generator(value, lambda seed: value.seed(mix(seed, salt)), value.getstate, value.setstate)
    if issubclass(kind, torch.Generator):
        return _of_torch(value, lambda seed: value.manual_seed(mix(seed, salt)))
    if issubclass(kind, np.random.RandomState) and value.get_state(False)["bit_generator"] == "MT19937":
        return Generator(
            value,
            lambda seed: value.seed(_numpy_key(mix(seed, salt))),
            lambda: pickle.dumps(value.get_state()),
            lambda mark: value.set_state(pickle.loads(mark)),
        )
    if issubclass(kind, np.random.Generator):
        bits = value.bit_generator
        return Generator(
            value,
            lambda seed: setattr(bits, "state", type(bits)(mix(seed, salt)).state),
            lambda: pickle.dumps(bits.state),
            lambda mark: setattr(bits, "state", pickle.loads(mark)),
        )
    return None


def seed_all(seed: int, generators: Generators = GENERATORS) -> None:
    """Seeds the three CPU generators, or those given, from a 64-bit number."""
    for generator in generators.values():
        generator.seed(seed)


class DrawWatch:
    """Tells which of the generators were drawn from since it was made, and can undo that."""

    def __init__(self, generators: Generators = GENERATORS) -> None:
        self._generators = generators
        self._marks = {name: generator.mark() for name, generator in generators.items()}

    def drawn(self) -> dict[str, Any]:
        """The present mark of each generator that has moved, by its name."""
        marks = {name: generator.mark() for name, generator in self._generators.items()}
        return {name: mark for name, mark in marks.items() if mark != self._marks[name]}

    def undo(self) -> None:
        for name, generator in self._generators.items():
            generator.restore(self._marks[name])


class MT19937(np.random.MT19937):
    """NumPy's Mersenne Twister, which can leave its words out of `np.random.get_state`.

    Only that call tells whether a normal draw is spare, and copying the words is nearly all of its time.
    NumPy puts the class's name into a state, so the name stays.
    """

    omits_words = False

    @property
    def state(self) -> Any:
        return {"bit_generator": "MT19937"} if self.omits_words else super().state

    @state.setter
    def state(self, state: Any) -> None:
        np.random.MT19937.state.__set__(self, state)  # type: ignore[attr-defined]


def _numpy_state_if_spare() -> Any:
    """NumPy's state if it has a spare normal draw, which `set_bit_generator` would drop. Otherwise None."""
    bits = get_bit_generator()
    if type(bits) is MT19937:
        bits.omits_words = True
        brief: Any = np.random.get_state(legacy=False)
        bits.omits_words = False
        if not brief["has_gauss"]:
            return None
    state: Any = np.random.get_state(legacy=False)
    return state if state["has_gauss"] else None


class NumpyDecoy:
    """Stands in for NumPy's global generator inside `with`, and tells whether the block has used it.

    That is far quicker than a `DrawWatch`, which copies the state twice. But it drops a spare normal draw,
    and no other thread may be using the generator.
    """

    def __init__(self) -> None:
        self.was_used = False
        self._decoy = np.random.MT19937(_DECOY_SEED)
        self._twin = np.random.MT19937(_DECOY_SEED)  # It gives the decoy's numbers, until that is used.

    def __enter__(self) -> None:
        self._outside = get_bit_generator()
        set_bit_generator(self._decoy)

    def __exit__(self, *_: object) -> None:
        self.was_used = get_bit_generator().random_raw(2).tolist() != self._twin.random_raw(2).tolist()
        set_bit_generator(self._outside)


class RandomStream:
    """Random numbers that are apart from the rest of the program's.

    Inside `with`, the global generators follow `seed`, and go on from where the last `with` left them.
    Outside, they are as if the block had never run.

    Args:
        seed: A 64-bit number.
        also: Generators of the user's to set aside in the same way. They begin as they are now.
        per_batch: Saves most of the time of entering and leaving. NumPy makes normal draws in pairs, and
            the spare one is then dropped. NumPy's numbers are others than without it.
        share_python: Leaves Python's generator in place, if the first `with` draws nothing from it.
    """

    def __init__(
        self,
        seed: int,
        *,
        also: Iterable[torch.Generator] = (),
        per_batch: bool = False,
        share_python: bool = False,
    ) -> None:
        self._per_batch = per_batch
        # These hold the side that is not in use: the stream's outside `with`, and the program's inside.
        self._numpy: Any = MT19937(seed)
        if not per_batch:
            np.random.RandomState(self._numpy).seed(_numpy_key(seed))
        self._numpy_state: Any = None
        self._torch = {generator: generator.get_state() for generator in also}
        self._torch[torch.default_generator] = torch.Generator().manual_seed(seed).get_state()
        self._python: Any = random.Random(seed).getstate()
        self._unused_python = self._python if share_python else None

    def __enter__(self) -> Self:
        self._swap()
        return self

    def __exit__(self, *_: object) -> None:
        self._swap()
        if self._python == self._unused_python:
            self._python = None
        self._unused_python = None

    def _swap(self) -> None:
        self._swap_numpy()
        for generator, state in self._torch.items():
            self._torch[generator] = generator.get_state()
            generator.set_state(state)
        if self._python is not None:
            leaving = random.getstate()
            random.setstate(self._python)
            self._python = leaving

    def _swap_numpy(self) -> None:
        """Exchanges the bit generator itself, which is quick. Only a spare normal draw needs the state."""
        entering_state = self._numpy_state
        if not self._per_batch:
            self._numpy_state = _numpy_state_if_spare()
        leaving = get_bit_generator()
        set_bit_generator(self._numpy)
        self._numpy = leaving
        if entering_state is not None:
            np.random.set_state(entering_state)


_turn = [threading.RLock()]
# A thread that has the turn is not forked along, and would never give it back.
at_fork(after_in_child=lambda: _turn.__setitem__(0, threading.RLock()))


@contextlib.contextmanager
def in_turn() -> Iterator[None]:
    """For code that swaps the global generators, which all threads share. One thread runs it at a time."""
    with _turn[0]:
        yield


@contextlib.contextmanager
def generators_restored(dataset: object) -> Iterator[None]:
    """Puts the generators that a dataset holds back as they were."""
    watch = DrawWatch(held_generators(dataset))
    try:
        yield
    finally:
        watch.undo()
