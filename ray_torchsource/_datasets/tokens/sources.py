"""A source as users name it: from its path to its token files."""

import glob
import os
from pathlib import Path

from ray_torchsource._core.storage import is_uri
from ray_torchsource._datasets.splits import check_one_split
from ray_torchsource._datasets.tokens import manifest

_NANOTRON_SUFFIX = "_input_ids.npy"
_SIDE_FILES = (".idx", ".index", ".metadata", ".loss", manifest.SUFFIX)


def find_files(source: str) -> list[Path]:
    """Returns the files of a file, a folder, a prefix or a glob pattern, as absolute paths in order."""
    if is_uri(source):
        raise ValueError(f"{source} is a URI, but token files are memory-mapped. Copy or mount them first.")
    path = Path(source).expanduser().absolute()
    if path.is_file() and not path.name.endswith(_SIDE_FILES):
        return [path]
    prefix = str(path).removesuffix(_NANOTRON_SUFFIX).removesuffix(manifest.SUFFIX)
    # A prefix wins over a folder of the same name, which often holds the text that it was made from.
    if os.path.isfile(prefix + manifest.SUFFIX):
        return _finished_shards(prefix)
    if path.is_dir():
        return _in_folder(path)
    for candidate in (f"{str(path).removesuffix('.idx')}.bin", f"{path}{_NANOTRON_SUFFIX}"):
        if os.path.isfile(candidate):
            return [Path(candidate)]
    matches = [Path(name) for name in sorted(glob.glob(os.path.expanduser(source)))]
    files = [file.absolute() for file in matches if file.is_file() and not file.name.endswith(_SIDE_FILES)]
    if not files:
        raise FileNotFoundError(
            f"{path} is no token file, folder, pattern that matches any, or prefix that tokenize wrote."
        )
    return files


def is_datatrove_folder(source: str, files: list[Path]) -> bool:
    return files[0].suffix == ".ds" and files[0].parent == Path(source).expanduser().absolute()


def _finished_shards(prefix: str) -> list[Path]:
    record = manifest.Manifest.load(prefix)
    if not record.complete:
        raise ValueError(
            f"{prefix} is unfinished: tokenize is still running, or was stopped. "
            "Run the same command again to finish it."
        )
    paths = [manifest.shard_path(prefix, number) for number in range(len(record.shards))]
    for path in paths:
        if not path.is_file():
            raise FileNotFoundError(f"{path} is missing. Run the same tokenize command again to restore it.")
    return paths


def _in_folder(folder: Path) -> list[Path]:
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    for name in names:
        if name.endswith(manifest.SUFFIX):
            _finished_shards(str(folder / name).removesuffix(manifest.SUFFIX))
    names = [n for n in names if n.endswith(".ds")] or [n for n in names if n.endswith((".bin", ".npy"))]
    if not names:
        raise FileNotFoundError(
            f"{folder} holds no .ds, .bin or .npy file. Name the folder that holds them, "
            "or make them with `ray-torchsource tokenize`."
        )
    check_one_split([str(folder / name) for name in names])
    return [folder / name for name in names]
