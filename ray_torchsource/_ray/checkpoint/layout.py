"""The layout of a checkpoint's folder: files named by their content, and a manifest written last."""

import json
import logging
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from pyarrow import fs

from ray_torchsource._ray.checkpoint.files import File, Folder, MemoryFile, StoredFile
from ray_torchsource._ray.checkpoint.preprocessors import StoredPreprocessor

logger = logging.getLogger(__name__)

VERSION = 1
MANIFEST = "torchsource.json"
RUN_RECORD = ".torchsource-run.json"
RUN_RECORD_VERSION = 2
_OURS = "torchsource-"
RAY_METADATA = ".metadata.json"
_KINDS = ("module", "factory", "state_dict")


@dataclass(frozen=True)
class Contents:
    """`kind` says what `model` holds. A plain Ray checkpoint has neither, only `others`."""

    kind: str | None = None
    model: File | None = None
    preprocessor: StoredPreprocessor | None = None
    others: Mapping[str, File] = field(default_factory=dict)

    def in_memory(self) -> "Contents":
        others = {name: MemoryFile(file.read()) for name, file in self.others.items()}
        return replace(self, model=self.model and MemoryFile(self.model.read()), others=others)


def load(folder: Folder) -> Contents:
    """Reads the manifest, and checks that its files are there. The model is read only when asked for."""
    manifest = _read_manifest(folder)
    if manifest is None:
        return _load_plain(folder)
    files = _listed(folder, manifest)
    for file in files.values():
        file.check_size()
    return _contents(folder, manifest, files)


def save(contents: Contents, folder: Folder) -> None:
    """Writes a checkpoint. Until its manifest is moved into place, the folder's earlier one stays whole."""
    if folder.filesystem.get_file_info(folder.path).is_file:
        raise NotADirectoryError(
            f"{folder.path!r} is a file, and a checkpoint is a folder. Choose another path."
        )
    earlier: Mapping[str, StoredFile] = {}
    with suppress(ValueError):
        earlier = _listed(folder, _read_manifest(folder) or {"files": {}})
    manifest, files = _manifest_of(contents)
    needed = {name: file for name, file in files.items() if not _holds(folder, name, file)}
    for name in needed:
        if name in contents.others and folder.size(name) is not None:
            raise FileExistsError(
                f"{folder.path!r} already holds a different {name}, which cannot be replaced safely. "
                "Save to a new folder."
            )
    _write(folder, manifest, needed)
    for name in earlier.keys() - files.keys():
        if name.startswith(_OURS):
            folder.delete(name)


def without_links_out(contents: Contents) -> Contents:
    """What a copy may hold. A stranger's folder could otherwise link to any file of its reader's."""

    def is_outside(file: File | None) -> bool:
        return isinstance(file, StoredFile) and file.folder.leads_outside(file.name)

    if outside := [name for name, file in contents.others.items() if is_outside(file)]:
        logger.warning("%s link(s) to files outside the checkpoint, and are not copied.", outside)
    others = {name: file for name, file in contents.others.items() if name not in outside}
    # A model whose checksum is listed is the file that its author meant, wherever a cache keeps it.
    if isinstance(model := contents.model, StoredFile) and is_outside(model) and model.checksum is None:
        raise model.folder.damaged(f"{model.name} has no checksum, and is a link that leaves the folder")
    if outside and contents.model is None and not others:
        raise ValueError(
            f"Every file of this checkpoint is a link that leaves its folder: {outside}. Copy them in."
        )
    return replace(contents, others=others)


def add_preprocessor(folder: Folder, preprocessor: StoredPreprocessor) -> None:
    """Gives a checkpoint that Ray Train has just stored a preprocessor, unless it has one."""
    sizes = folder.sizes()
    if not sizes:  # Ray has already pruned it.
        return
    manifest = _read_manifest(folder)
    contents = _contents(folder, manifest, _listed(folder, manifest)) if manifest else Contents()
    # Each worker may have added files of its own, which no manifest lists yet.
    others = _others(folder, sizes)
    manifest, files = _manifest_of(
        replace(contents, preprocessor=contents.preprocessor or preprocessor, others=others)
    )
    _write(folder, manifest, {name: file for name, file in files.items() if name not in sizes})


def write_run_record(folder: Folder, record: Mapping[str, Any]) -> None:
    """What `TorchTrainer` adds to a checkpoint before it is uploaded."""
    text = json.dumps({"version": RUN_RECORD_VERSION, **record}, indent=2).encode()
    folder.write(RUN_RECORD, np.frombuffer(text, np.uint8))


def read_run_record(folder: Folder) -> dict[str, Any]:
    return _read_versioned(folder, RUN_RECORD, RUN_RECORD_VERSION) or {}


def _write(folder: Folder, manifest: dict[str, Any], files: Mapping[str, File]) -> None:
    # The draft goes first: it marks a folder without a manifest as an interrupted save.
    draft = f"{_OURS}{uuid.uuid4().hex}.draft"
    text = np.frombuffer(json.dumps(manifest, indent=2).encode() + b"\n", np.uint8)
    folder.filesystem.create_dir(folder.path)
    try:
        folder.write(draft, text)
        for name, file in files.items():
            folder.write(name, file.read())
        try:
            folder.filesystem.move(folder.join(draft), folder.join(MANIFEST))
        except (OSError, NotImplementedError):
            # A store that cannot rename shows an object only once all of it is written.
            folder.write(MANIFEST, text)
    except BaseException:
        with suppress(OSError, NotImplementedError):
            if not _holds(folder, MANIFEST, MemoryFile(text)):  # Ctrl-C can come just after the move.
                for name in [*files, draft]:
                    folder.delete(name)
        raise
    with suppress(OSError, NotImplementedError):
        folder.delete(draft)


def _holds(folder: Folder, name: str, file: File) -> bool:
    return folder.size(name) == file.size and np.array_equal(folder.read(name), file.read())


def _manifest_of(contents: Contents) -> tuple[dict[str, Any], dict[str, File]]:
    manifest: dict[str, Any] = {"version": VERSION, "model": None, "preprocessor": None}
    files = dict(contents.others)
    if contents.model is not None:
        name = f"{_OURS}model-{contents.model.checksum!s:.16}.pt"
        manifest["model"], files[name] = {"kind": contents.kind, "file": name}, contents.model
    if contents.preprocessor is not None:
        pickled = MemoryFile.of(contents.preprocessor.pickled)
        name = f"{_OURS}preprocessor-{pickled.checksum:.16}.pkl"
        manifest["preprocessor"], files[name] = (
            {"recipe": contents.preprocessor.recipe, "file": name},
            pickled,
        )
    manifest["files"] = {name: {"bytes": file.size, "sha256": file.checksum} for name, file in files.items()}
    return manifest, files


def _read_manifest(folder: Folder) -> dict[str, Any] | None:
    return _read_versioned(folder, MANIFEST, VERSION)


def _read_versioned(folder: Folder, name: str, version: int) -> dict[str, Any] | None:
    if folder.size(name) is None:
        return None
    try:
        manifest = json.loads(folder.read(name).tobytes())
        newer = manifest["version"] > version
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise folder.damaged(f"{name} cannot be read ({error!r})") from error
    if newer:
        raise ValueError(
            f"The checkpoint in {folder.path!r} has format version {manifest['version']}, and this "
            f"ray-torchsource reads up to {version}. Upgrade ray-torchsource."
        )
    return manifest


def _listed(folder: Folder, manifest: dict[str, Any]) -> dict[str, StoredFile]:
    try:
        files = {
            name: StoredFile(folder, name, e["bytes"], e["sha256"]) for name, e in manifest["files"].items()
        }
    except (KeyError, TypeError, AttributeError) as error:
        raise folder.damaged(f"{MANIFEST} has no valid list of files ({error!r})") from error
    for name in files:
        if {"", ".."} & set(name.split("/")):
            raise folder.damaged(f"{MANIFEST} lists {name!r}, which is outside the folder")
    return files


def _contents(folder: Folder, manifest: dict[str, Any], files: Mapping[str, StoredFile]) -> Contents:
    others = dict(files)
    try:
        model, described = manifest["model"], manifest["preprocessor"]
        kind, weights = (model["kind"], others.pop(model["file"])) if model else (None, None)
        recipe, pickled = (described["recipe"], others.pop(described["file"])) if described else ({}, None)
    except (KeyError, TypeError) as error:
        raise folder.damaged(f"{MANIFEST} lacks an entry ({error!r})") from error
    if pickled and pickled.checksum is None:
        raise folder.damaged(f"{MANIFEST} gives no checksum for {pickled.name}")
    if weights and kind not in _KINDS:
        raise folder.damaged(f"{MANIFEST} names an unknown kind of model, {kind!r}")
    preprocessor = StoredPreprocessor(recipe, pickled.read().tobytes()) if pickled else None
    return Contents(kind, weights, preprocessor, others)


def _load_plain(folder: Folder) -> Contents:
    if folder.filesystem.get_file_info(folder.path).type == fs.FileType.File:
        raise NotADirectoryError(f"{folder.path!r} is a file. Pass the folder that holds the checkpoint.")
    sizes = folder.sizes()
    if not sizes:
        raise FileNotFoundError(f"There is no checkpoint in {folder.path!r}: the folder is missing or empty.")
    if any(name.startswith(_OURS) for name in sizes):
        raise folder.damaged(f"{MANIFEST} is missing, so a save or a copy was interrupted")
    if inner := sorted(name.rpartition("/")[0] for name in sizes if name.endswith(f"/{MANIFEST}")):
        raise FileNotFoundError(
            f"{folder.path!r} is not a checkpoint, but holds {len(inner)}. "
            f"Pass one, such as {folder.join(inner[-1])!r}."
        )
    return Contents(others=_others(folder, sizes))


def _others(folder: Folder, sizes: Mapping[str, int]) -> dict[str, StoredFile]:
    return {
        name: StoredFile(folder, name, size)
        for name, size in sorted(sizes.items())
        if name not in (MANIFEST, RAY_METADATA, RUN_RECORD) and not name.startswith(_OURS)
    }
