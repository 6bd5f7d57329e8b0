"""WebDataset's layout: `cats/001.jpg` and `cats/001.cls`, side by side, are the sample `cats/001`."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ray_torchsource._datasets.tar.members import Member

_METADATA = re.compile(r"__[^/]*__($|/)")


class Group(NamedTuple):
    """The members of one sample, each with the name of its field."""

    name: str
    fields: list[tuple[str, Member]]

    @property
    def start(self) -> int:
        return self.fields[0][1].start

    @property
    def stop(self) -> int:
        return self.fields[-1][1].stop


def name_and_field(path: str) -> tuple[str, str] | None:
    """A path's parts before and after the first dot of its base name. None if it belongs to no sample."""
    path = path.removeprefix("./")
    base_start = path.rfind("/") + 1
    dot = path.find(".", base_start)
    # A hidden file is no field. macOS's tar puts one, such as `._001.jpg`, before each member.
    if dot <= base_start or _METADATA.match(path):
        return None
    return path[:dot], path[dot + 1 :].lower()


def groups(members: Iterable[Member]) -> Iterator[Group]:
    """Each run of regular files with one name."""
    group = None
    for member in members:
        parts = name_and_field(member.name)
        if parts is None or not member.is_file:
            continue
        name, field = parts
        if group is None or group.name != name:
            if group is not None:
                yield group
            group = Group(name, [])
        group.fields.append((field, member))
    if group is not None:
        yield group
