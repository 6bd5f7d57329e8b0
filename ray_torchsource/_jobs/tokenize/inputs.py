"""From an `--input` to its files, with none left out in silence."""

import re
from fnmatch import fnmatchcase
from pathlib import PurePath

from ray_torchsource._core.listing import list_infos
from ray_torchsource._core.storage import Store
from ray_torchsource._core.uris import is_uri
from ray_torchsource._datasets.files.file import File
from ray_torchsource._datasets.files.keys import without_credentials
from ray_torchsource._datasets.parquet.tables import current_files
from ray_torchsource._datasets.parquet.unfinished import check_finished
from ray_torchsource._datasets.splits import check_one_split
from ray_torchsource._datasets.tables.formats import ending_of, format_of

KINDS = "files that end in .jsonl, .json, .csv, .tsv, .txt or .parquet, plain or compressed"
# Our own output, writers' markers and logs, checksums, and a folder's notes.
_NOT_TEXT = re.compile(
    r"(\.tokenize\.json|_\d{5,}\.ds(\.index|\.metadata)?|\.(crc|md5|sha\d+))$"
    r"|(^|/)(_temporary|_delta_log|_spark_metadata|__MACOSX)/"
    r"|(^|/)(_SUCCESS|_LIMITED|_(common_)?metadata|_(started|committed)_\d+|Thumbs\.db|desktop\.ini|(MD5|SHA\d+)SUMS)$"
    r"|(^|/)(?i:(README|LICEN[SC]E|NOTICE|CITATION)(\.(md|rst|cff))?)$"
)


def shown(location: str) -> str:
    """A path or a URI as messages name it."""
    return without_credentials(location) if is_uri(location) else location


def find_files(name: str, store: Store, path: str) -> list[File]:
    """The files of a file, a folder or a glob pattern, in the order of their names.

    Args:
        name: The input as it was typed. Each file's key is its path in that manner, without credentials.
        store, path: Where the input lies.
    """
    name = shown(name)
    try:
        root, entries = list_infos(store.filesystem, path, "")
    except FileNotFoundError:
        return []
    if [entry.path for entry in entries] == [root]:
        if not format_of(PurePath(root)):
            raise ValueError(f"{name} has an unknown ending. --input takes {KINDS}.")
        return [File(name, store, root, entries[0].size, entries[0].mtime_ns)]

    pattern = path[len(root) :].split("/")[1:]
    found = {entry.path: entry for entry in entries if not _is_hidden(entry.path[len(root) :], pattern)}
    kept = [file for file in found if not _NOT_TEXT.search(file[len(root) :])]
    if any(format_of(PurePath(file)) == "parquet" for file in kept):
        kept = current_files(store.filesystem, root, list(found), kept, whole=False)
    known = [file for file in kept if format_of(PurePath(file))]
    endings = sorted({ending_of(PurePath(file)) for file in known})
    if not pattern:  # A pattern says which files are meant.
        check_finished(store.filesystem, root, list(found), kept, min(endings, default=""))
        check_one_split(known)

    names = name.rstrip("/").split("/")
    top = "".join(f"{part}/" for part in names[: len(names) - len(pattern)] if part != ".")
    keys = {file: top + file[len(root) + 1 :] for file in kept}
    if unknown := [keys[file] for file in kept if not format_of(PurePath(file))]:
        listed = ", ".join(unknown[:5]) + ", ..." * (len(unknown) > 5)
        patterns = " ".join(f"--input '{top}**/*{ending}'" for ending in endings)
        way_out = f" To leave them out, pass {patterns}." if patterns else ""
        raise ValueError(
            f"--input {name} holds files with an unknown ending, {len(unknown):,} in all: {listed}. It takes "
            f"{KINDS}. To read those too, give them such an ending.{way_out}"
        )
    return [File(keys[file], store, file, found[file].size, found[file].mtime_ns) for file in kept]


def _is_hidden(path: str, pattern: list[str]) -> bool:
    """Such as editors' backups and macOS's "._" copies. A pattern may ask for one by its dot."""
    asked_for = [part for part in pattern if part.startswith(".")]
    hidden = [name for name in path.split("/") if name.startswith(".")]
    return not all(any(fnmatchcase(name, part) for part in asked_for) for name in hidden)
