"""The public checkpoint class."""

import copy
import math
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from pyarrow import fs
from ray.data.preprocessor import Preprocessor
from ray.train import Checkpoint
from torch import nn

from ray_torchsource._core.storage import StrPath
from ray_torchsource._ray.checkpoint import layout, models
from ray_torchsource._ray.checkpoint.files import Folder
from ray_torchsource._ray.checkpoint.layout import Contents
from ray_torchsource._ray.checkpoint.preprocessors import StoredPreprocessor
from ray_torchsource._ray.preprocess.steps import check_preprocessor

# Ray Train asks for `path` from its upload threads too.
_STAGING = threading.Lock()


class TorchCheckpoint(Checkpoint):
    """A `ray.train.Checkpoint` that holds a PyTorch model and its preprocessor.

    `TorchCheckpoint(other.path, other.filesystem)` opens any Ray checkpoint, and reads nothing yet.

    Args:
        path: A local folder, a URI, or a folder on `filesystem`.
        filesystem: A PyArrow file system.
        trust: As for `from_uri`.
    """

    _folder: Folder | None = None  # None for a checkpoint in memory.
    _contents: Contents | None = None
    _preprocessor: Preprocessor | None = None
    _has_live_preprocessor = False
    _metadata: Mapping[str, Any] = {}
    _scratch: Folder | None = None
    _staged: object = None
    _trusted = True  # What was made in this process.
    _preprocessor_is_ours = False  # Set here, perhaps on a stranger's weights.

    def __init__(
        self, path: StrPath, filesystem: fs.FileSystem | None = None, *, trust: bool = False
    ) -> None:
        folder = Folder.at(path, filesystem)
        super().__init__(folder.path, folder.filesystem)
        if not isinstance(trust, bool):
            raise TypeError(f"trust must be True or False, but got {trust!r}.")
        self._folder, self._trusted = folder, trust

    @classmethod
    def from_model(
        cls, model_or_factory: models.ModelOrFactory, *, preprocessor: Preprocessor | None = None
    ) -> Self:
        """Takes a copy of a model as it is now, or keeps a function that `get_model()` will call.

        Args:
            model_or_factory: A module, or a function that returns one.
            preprocessor: What its inputs go through first.
        """
        checkpoint = cls._of(models.pack_model(model_or_factory))
        checkpoint.set_preprocessor(preprocessor)
        return checkpoint

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any], *, preprocessor: Preprocessor | None = None) -> Self:
        """Takes a copy of the weights as they are now.

        Args:
            state: A `state_dict()`, of tensors and plain Python values.
            preprocessor: What the model's inputs go through first.
        """
        checkpoint = cls._of(models.pack_state_dict(state))
        checkpoint.set_preprocessor(preprocessor)
        return checkpoint

    @classmethod
    def from_uri(cls, uri: StrPath, trust: bool = False) -> Self:
        """Opens a stored checkpoint, and checks that it is complete.

        Args:
            uri: A local folder, or a URI such as s3://bucket/model.
            trust: Whether a stored model, factory or preprocessor may be unpickled, which runs whatever
                code its author chose. Weights alone need no trust.
        """
        checkpoint = cls(uri, trust=trust)
        checkpoint._loaded()
        return checkpoint

    @classmethod
    def from_directory(cls, path: StrPath, trust: bool = False) -> Self:
        """As Ray's, with the `trust` of `from_uri`."""
        return cls(path, fs.LocalFileSystem(), trust=trust)

    def to_uri(self, uri: StrPath) -> str:
        """Saves the checkpoint, with the preprocessor as it is now, and returns `uri`.

        Args:
            uri: A local folder, or a URI such as s3://bucket/model.
        """
        self._save(layout.without_links_out(self._current()), folder := Folder.at(uri))
        folder.delete(layout.RUN_RECORD)  # It spoke of what the folder held before.
        return os.fspath(uri)

    def get_model(self, model: models.ModelOrFactory | None = None) -> nn.Module:
        """A new copy of the model, on the CPU.

        Args:
            model: For a state dict, the module that it is loaded into, or a function that returns one.
        """
        self._check_trust(preprocessor=False)
        return models.unpack_model(self._loaded(), model)

    def get_preprocessor(self) -> Preprocessor | None:
        """The preprocessor: the same object each time, so changes to it take effect."""
        if not self._has_live_preprocessor:
            self._check_trust(model=False)
            stored = self._stored_preprocessor()
            self.set_preprocessor(stored and stored.load())
        return self._preprocessor

    def set_preprocessor(self, preprocessor: Preprocessor | None) -> None:
        """Replaces the preprocessor. Stored files change only by `to_uri`.

        Args:
            preprocessor: One of ours or of Ray's, or None for none.
        """
        if preprocessor is not None:
            check_preprocessor(preprocessor)
        self._preprocessor, self._has_live_preprocessor = preprocessor, True
        self._preprocessor_is_ours = True

    def get_metadata(self) -> dict[str, Any]:
        if self._folder is None:
            return copy.deepcopy(dict(self._metadata))
        return {} if self._folder.leads_outside(layout.RAY_METADATA) else super().get_metadata()

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        if self._folder:
            super().set_metadata(metadata)
        else:
            self._metadata = copy.deepcopy(metadata)

    @property
    def path(self) -> str:
        """The folder. A checkpoint in memory gets a temporary one, which lasts as long as it does."""
        return (self._folder or self._stage()).path

    @path.setter
    def path(self, path: str) -> None:
        self._folder = self._folder and replace(self._folder, path=path)

    def __repr__(self) -> str:
        return f"TorchCheckpoint({repr(self._folder.path) if self._folder else 'in memory'})"

    def __getstate__(self) -> dict[str, Any]:
        local = ("_preprocessor", "_has_live_preprocessor", "_scratch", "_staged")
        state = {name: value for name, value in vars(self).items() if name not in local}
        return state | {"_contents": self._current()} if self._has_live_preprocessor else state

    def _check_trust(self, *, model: bool = True, preprocessor: bool = True) -> None:
        """Refuses if loading these parts would unpickle what nobody has vouched for."""
        if self._trusted:
            return
        contents = self._loaded()
        if model and contents.model is not None and contents.kind != "state_dict":
            part = "a whole model" if contents.kind == "module" else "a function that builds the model"
        elif preprocessor and contents.preprocessor is not None and not self._preprocessor_is_ours:
            part = "a preprocessor"
        else:
            return
        raise ValueError(
            f"{self!r} holds {part} as a pickle, and loading that runs whatever code its author chose. "
            "If you trust the author, open the checkpoint with trust=True, or pass the command --trust."
        )

    def _portable(self, *, with_preprocessor: bool = True) -> Self:
        """A copy whose pickle carries every file and the current preprocessor, so it loads on any node."""
        contents = self._current() if with_preprocessor else replace(self._loaded(), preprocessor=None)
        portable = self._of(contents.in_memory())
        portable.set_metadata(self.get_metadata())
        portable._trusted, portable._preprocessor_is_ours = self._trusted, self._preprocessor_is_ours
        return portable

    def _weights_bytes(self) -> float:
        contents = self._loaded()
        files = [contents.model] if contents.model else contents.others.values()
        return math.inf if contents.kind == "factory" else sum(file.size for file in files)

    @classmethod
    def _of(cls, contents: Contents) -> Self:
        checkpoint = cls.__new__(cls)
        Checkpoint.__init__(checkpoint, "", fs.LocalFileSystem())
        checkpoint._contents = contents
        return checkpoint

    def _loaded(self) -> Contents:
        if self._contents is None:
            assert self._folder is not None
            self._contents = layout.load(self._folder)
        return self._contents

    def _stored_preprocessor(self) -> StoredPreprocessor | None:
        stored = self._loaded().preprocessor
        if stored is None and self._folder and layout.read_run_record(self._folder).get("has_preprocessor"):
            raise ValueError(
                f"{self!r} lacks its run's preprocessor, which is added a moment after the report. If the "
                "run was killed in that moment, call set_preprocessor with that of an earlier checkpoint."
            )
        return stored

    def _current(self) -> Contents:
        if not self._has_live_preprocessor:
            return replace(self._loaded(), preprocessor=self._stored_preprocessor())
        live = self._preprocessor
        return replace(self._loaded(), preprocessor=None if live is None else StoredPreprocessor.of(live))

    def _save(self, contents: Contents, folder: Folder) -> None:
        metadata = self.get_metadata()
        layout.save(contents, folder)
        saved = Checkpoint(folder.path, folder.filesystem)
        if metadata != saved.get_metadata():
            saved.set_metadata(metadata)

    def _stage(self) -> Folder:
        with _STAGING:
            if self._scratch is None:
                self._scratch = Folder.at(tempfile.mkdtemp(prefix="torch-checkpoint-"))
                weakref.finalize(self, shutil.rmtree, self._scratch.path, ignore_errors=True)
            contents = self._current()
            wanted = (contents.preprocessor, self._metadata)
            # Ray Train deletes the folder after an upload in the background.
            if wanted != self._staged or self._scratch.size(layout.MANIFEST) is None:
                self._save(contents, self._scratch)
                self._staged = wanted
            return self._scratch
