"""Which kind of data a folder or a pattern holds, by the endings of its files."""

import re
from collections import defaultdict
from pathlib import PurePosixPath

import click

from ray_torchsource._core.storage import locate
from ray_torchsource._core.uris import is_uri, split_uri
from ray_torchsource._datasets.files.keys import is_url
from ray_torchsource._datasets.files.layout import FileKind, find_files
from ray_torchsource._datasets.images.folder import IMAGES
from ray_torchsource._datasets.media.audio import AUDIO
from ray_torchsource._datasets.media.video import VIDEOS
from ray_torchsource._datasets.parquet.files import is_data, is_hidden
from ray_torchsource._datasets.tables.formats import format_of
from ray_torchsource._datasets.tar.listing import SHARDS

# An MP4 or WebM file is of two kinds, and counts as the first.
_BY_ENDING = {"images": IMAGES, "video": VIDEOS, "audio": AUDIO, "tar": SHARDS}
_NEVER_DATA = re.compile(r"(readme|license)(\.\w+)?|thumbs\.db|desktop\.ini", re.IGNORECASE)


def kind_at(location: str, possible: list[str]) -> str:
    """The one kind of the files there. `possible` are the kinds that take all the flags that were given."""
    if len(possible) == 1:
        return possible[0]
    path = location
    if is_url(location):
        path = location.partition("?")[0]
    elif is_uri(location):
        path = split_uri(location)[1]
    if (kind := _kind_of(path)) != "files" or is_url(location):
        return kind
    found = _names_by_kind(location)
    fitting = [kind for kind in found if kind in possible] or list(found)
    if len(fitting) == 1:
        return fitting[0]
    counts = "; ".join(f"{kind}: {len(found[kind]):,}, such as {found[kind][0]!r}" for kind in fitting)
    raise click.BadParameter(
        f"{location} holds several kinds of data ({counts}). Pick one with --kind {fitting[0]}, or with a "
        "pattern in quotes. With --kind files, every file is taken as its bytes.",
        param_hint="DATA",
    )


def _kind_of(name: str) -> str:
    for kind, files in _BY_ENDING.items():
        if files.takes(name) or files.leaves_out(name):
            return kind
    return "files" if format_of(PurePosixPath(name)) in (None, "text") else "table"


def _names_by_kind(location: str) -> dict[str, list[str]]:
    """Without the notes that lie beside the data. The kind with the most files comes first."""
    try:
        names = list(find_files(*locate(location), FileKind("file")).files)
    except FileNotFoundError:  # A table called metadata.csv may be all that there is.
        return {"table": []}
    names = [name for name in names if not _is_never_data(name)]
    data = [name for name in names if not _is_note(name)]
    found = _grouped(data)
    # A few documents beside photos are notes, but a few photos beside documents are not the data.
    if "table" not in found and len(names) > 2 * len(data):
        found = _grouped(names)
    return dict(sorted(found.items(), key=lambda item: -len(item[1]))) or {"table": []}


def _is_never_data(name: str) -> bool:
    if _kind_of(name) in _BY_ENDING:  # A camera writes names such as _DSC0042.JPG.
        return False
    return is_hidden(".", name) or _NEVER_DATA.fullmatch(PurePosixPath(name).name) is not None


def _is_note(name: str) -> bool:
    return _kind_of(name) not in _BY_ENDING and not is_data(".", name)


def _grouped(names: list[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name in names:
        found[_kind_of(name)].append(name)
    return found
