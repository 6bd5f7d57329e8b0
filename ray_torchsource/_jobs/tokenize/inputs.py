"""From an `--input` to its files, with none left out in silence."""

import glob
import os
import re
from pathlib import Path

from pyarrow import fs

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


def find_files(name: str) -> list[Path]:
    """The files of a file, a folder or a glob pattern, in the order of their names."""
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        if not format_of(path):
            raise ValueError(f"{name} has an unknown ending. --input takes {KINDS}.")
        return [path]
    # A folder that exists is no pattern, whatever its name holds.
    top = next(folder for folder in (path, *path.parents) if folder.is_dir())
    matches = ["."] if top == path else glob.glob(str(path.relative_to(top)), root_dir=top, recursive=True)
    found = sorted({file for match in matches for file in _files_at(str(top / match))})
    root = os.path.abspath(top)
    given = {os.path.abspath(file): Path(file) for file in found}
    kept = [file for file in given if not _NOT_TEXT.search(file[len(root) :])]
    if any(format_of(Path(file)) == "parquet" for file in kept):
        kept = current_files(fs.LocalFileSystem(), root, list(given), kept, whole=False)
    endings = sorted({ending_of(given[file]) for file in kept if format_of(given[file])})
    # A pattern says which files are meant.
    if top == path:
        check_finished(fs.LocalFileSystem(), root, list(given), kept, min(endings, default=""))
        check_one_split([file for file in kept if format_of(given[file])])
    if unknown := [str(given[file]) for file in kept if not format_of(given[file])]:
        listed = ", ".join(unknown[:5]) + ", ..." * (len(unknown) > 5)
        patterns = " ".join(f"--input '{root}/**/*{ending}'" for ending in endings)
        way_out = f" To leave them out, pass {patterns}." if patterns else ""
        raise ValueError(
            f"--input {name} holds files with an unknown ending, {len(unknown):,} in all: {listed}. It takes "
            f"{KINDS}. To read those too, give them such an ending.{way_out}"
        )
    return [given[file] for file in kept]


def _files_at(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    # Unlike Path.glob, this leaves out hidden files, such as editors' backups and macOS's "._" copies.
    below = (os.path.join(path, name) for name in glob.glob("**", root_dir=path, recursive=True))
    return [str(Path(file)) for file in below if not os.path.isdir(file)]
