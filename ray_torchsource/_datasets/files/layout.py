"""Which files under a root are samples, in which order, and which folders are classes."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from pyarrow import fs

from ray_torchsource._columns.types import RECORD
from ray_torchsource._core.listing import Entry, list_folder, list_infos
from ray_torchsource._datasets.files.keys import printable

logger = logging.getLogger(__name__)

_HIDDEN = (".", "__MACOSX")
_TABLES = ("metadata.csv", "metadata.jsonl")
_FIRST_JOB_FILES = (".lock", ".staged-")
_LISTED_AT_ONCE = 32


@dataclass(frozen=True)
class FileKind:
    """The files that a dataset takes from a folder.

    Attributes:
        noun: What messages call one, such as "image".
        endings: In lower case. With none, any file is taken.
        unread_endings: Those of the same kind that cannot be read, and are left out with a warning.
    """

    noun: str
    endings: tuple[str, ...] = ()
    unread_endings: tuple[str, ...] = ()

    def takes(self, name: str) -> bool:
        return not self.endings or name.lower().endswith(self.endings)

    def leaves_out(self, name: str) -> bool:
        return name.lower().endswith(self.unread_endings)


class Found(NamedTuple):
    """What a folder or pattern holds, by the paths under its root.

    Attributes:
        root: The folder, or the one in which the pattern starts.
        files: In torchvision's order: class, folder, name.
        tables: The tables of metadata that lie beside or above any of those.
    """

    root: str
    files: dict[str, Entry]
    tables: dict[str, Entry]


def find_files(filesystem: fs.FileSystem, path: str, kind: FileKind) -> Found:
    """The files of a kind, without hidden ones, tables of metadata, or the output of jobs."""
    root, found = list_infos(
        filesystem, path, f"a folder of {kind.noun}s or a glob pattern", is_marker=_is_marker
    )
    is_one_file = [entry.path for entry in found] == [root]
    if is_one_file:
        root = root.rpartition("/")[0]
    files = {entry.path[len(root) + 1 :]: entry for entry in found}
    shown = [name for name in files if not any(part.startswith(_HIDDEN) for part in name.split("/"))]
    _report_left_out(list(filter(kind.leaves_out, shown)), kind, "their format is not read")

    tables = {name: files[name] for name in shown if files[name].name.lower() in _TABLES and not is_one_file}
    names = [name for name in shown if kind.takes(name) and name not in tables]
    outputs = tuple(name.removesuffix(RECORD) for name in files if name.endswith(f"/{RECORD}"))
    in_outputs = [name for name in names if name.startswith(outputs)]
    _report_left_out(in_outputs, kind, "they lie in a job's output folder")
    names = [name for name in names if not name.startswith(outputs)]
    if not names:
        message = f"{printable(path)} holds no {kind.noun}."
        if kind.endings:
            message += f" The endings that are read: {', '.join(kind.endings)}."
        raise FileNotFoundError(message)
    names.sort(key=lambda name: (name.partition("/")[0], *name.rpartition("/")))
    return Found(root, {name: files[name] for name in names}, _above(names, tables))


def _is_marker(name: str) -> bool:
    return name == RECORD or name.lower() in _TABLES


def _above(names: list[str], tables: dict[str, Entry]) -> dict[str, Entry]:
    if not tables:
        return {}
    folders = {""}
    for folder in {name.rpartition("/")[0] for name in names}:
        while folder not in folders:
            folders.add(folder)
            folder = folder.rpartition("/")[0]
    return {name: entry for name, entry in tables.items() if name.rpartition("/")[0] in folders}


def find_classes(filesystem: fs.FileSystem, root: str, names: list[str], kind: FileKind) -> list[str]:
    """The sorted class folders of the files called `names`, or none if a file lies outside them."""
    loose = sum("/" not in name for name in names)
    if 0 < loose < len(names):
        logger.warning(
            "%s holds %ss both in folders and beside them, so none has a label.", printable(root), kind.noun
        )
    if loose:
        return []
    classes = {name.partition("/")[0] for name in names}
    # Folders without a sample count too, so that an empty class shifts no other's label.
    others = [
        entry
        for entry in list_folder(filesystem, root)
        if entry.is_folder and entry.name not in classes and not entry.name.startswith(_HIDDEN)
    ]
    with ThreadPoolExecutor(_LISTED_AT_ONCE, thread_name_prefix="rts-classes") as threads:
        are_output = list(threads.map(partial(_is_for_output, filesystem, kind), others))
    classes.update(entry.name for entry, is_output in zip(others, are_output, strict=True) if not is_output)
    return sorted(classes)


def _report_left_out(names: list[str], kind: FileKind, reason: str) -> None:
    if names:
        logger.warning(
            "%d %ss such as %s are left out, since %s.", len(names), kind.noun, printable(names[0]), reason
        )


def _is_for_output(filesystem: fs.FileSystem, kind: FileKind, top: Entry) -> bool:
    """Whether a folder is a job's output folder, or holds one at any depth and no sample outside it."""
    has_job = False
    folders = [top]
    # Level by level, since a class that a pattern leaves out may be large, and its first file settles it.
    while folders:
        try:
            entries = list_folder(filesystem, folders.pop().path)
        except (PermissionError, FileNotFoundError):  # No sample comes from here, so it need not be readable.
            continue
        if _is_job_folder(entries):
            has_job = True
            continue
        for entry in entries:
            if entry.name.startswith(_HIDDEN):
                continue
            if entry.is_folder:
                folders.append(entry)
            elif kind.takes(entry.name) or kind.leaves_out(entry.name):
                return False
    return has_job


def _is_job_folder(entries: list[Entry]) -> bool:
    """Whether these are the contents of a job's folder. A job that is starting has no record yet."""
    if any(entry.name == RECORD for entry in entries):
        return True
    return bool(entries) and all(entry.name.startswith(_FIRST_JOB_FILES) for entry in entries)
