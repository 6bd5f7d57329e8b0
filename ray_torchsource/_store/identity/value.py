"""The identity as a value: its parts, how two are compared, and its form in a folder's record."""

from dataclasses import asdict, dataclass
from typing import Any

WEIGHTS = "the model's weights"


@dataclass(frozen=True)
class Part:
    """One thing that decides a row, such as the weights or `postprocess`.

    Attributes:
        name: What it is. Two identities are compared name by name.
        by_bytecode: Its digest, with any code in it taken from the bytecode.
        by_source: Its digest, with any code in it taken from the source, where that is the running code's.
        detail: For messages alone, such as the function's name.
    """

    name: str
    by_bytecode: str
    by_source: str
    detail: str = ""

    def agrees_with(self, other: "Part") -> bool:
        # Bytecode differs between versions of Python, and source can be missing. Either is proof enough.
        return self.by_bytecode == other.by_bytecode or self.by_source == other.by_source


@dataclass(frozen=True)
class Identity:
    """All that decides a row, besides its sample, as named digests. Compare two with `difference`.

    Attributes:
        parts: The digests.
        unseen: What may decide a row but could not be looked into, in words for a message.
    """

    parts: tuple[Part, ...] = ()
    unseen: tuple[str, ...] = ()

    def __or__(self, other: "Identity") -> "Identity":
        """The parts of both. Of two with one name, the right one stays."""
        parts = {part.name: part for part in self.parts + other.parts}
        return Identity(tuple(parts.values()), tuple(dict.fromkeys(self.unseen + other.unseen)))

    def difference(self, new: "Identity") -> str | None:
        """A noun phrase for the first part that differs or that only one has, or None if there is none."""
        old_parts = {part.name: part for part in self.parts}
        new_parts = {part.name: part for part in new.parts}
        for name in sorted(old_parts | new_parts, key=lambda name: name != WEIGHTS):
            sides = [parts[name] for parts in (new_parts, old_parts) if name in parts]
            if len(sides) == 2 and sides[0].agrees_with(sides[1]):
                continue
            details = [part.detail for part in sides if part.detail]
            return f"{name} ({details[0]})" if details else name
        return None

    def to_json(self) -> dict[str, Any]:
        return {"parts": [asdict(part) for part in self.parts], "unseen": list(self.unseen)}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Identity":
        parts = [
            Part(part["name"], part["by_bytecode"], part["by_source"], part.get("detail", ""))
            for part in content.get("parts", ())
        ]
        return cls(tuple(parts), tuple(content.get("unseen", ())))
