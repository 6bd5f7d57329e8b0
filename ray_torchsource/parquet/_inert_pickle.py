"""Reading what a pickle describes, without importing or calling anything that it names."""

import io
import pickle
import pickletools
from typing import Any, ClassVar


class Inert:
    """Stands for any class or function, and only records what the pickle does with it.

    A subclass is the global called `name`; an instance is the result of calling it with `args`.
    """

    name: ClassVar[str]
    args: tuple[Any, ...]
    items: dict[Any, Any]
    state: Any = None

    def __new__(cls, *args: Any, **keywords: Any) -> "Inert":
        record = super().__new__(cls)
        record.args, record.items = args, {}
        return record

    def __call__(self, *args: Any) -> "Inert":
        return type(self)(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Inert]:
        return type("Inert", (Inert,), {"name": f"{module}.{name}"})


def load_inert(data: bytes) -> Any:
    """Returns plain values and containers as they are, and `Inert` in place of everything else."""
    for opcode, argument, _ in pickletools.genops(data):
        # The first finds objects without `find_class`; the second would allocate a table that long.
        if opcode.name.startswith("EXT") or (opcode.name.endswith("PUT") and int(argument or 0) > len(data)):
            raise pickle.UnpicklingError(f"it holds the instruction {opcode.name} {argument}")
    return _Unpickler(io.BytesIO(data), encoding="latin1").load()
