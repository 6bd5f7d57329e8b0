"""The dataset of audio files."""

from collections.abc import Callable
from typing import Any

import torch

from ray_torchsource._core.checks import require, whole_number
from ray_torchsource._datasets.files.dataset import FileDataset, Sample
from ray_torchsource._datasets.files.file import File
from ray_torchsource._datasets.files.layout import FileKind
from ray_torchsource._datasets.files.listing import Source
from ray_torchsource._datasets.media.sound import decode_audio

AUDIO = FileKind(
    "audio file",
    endings=(
        *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".m4b", ".aac", ".wma"),
        *(".aif", ".aiff", ".aifc", ".au", ".sph", ".mka", ".webm", ".mp4"),
    ),
    unread_endings=(".amr", ".ape", ".wv", ".caf", ".w64", ".ac3", ".mp2"),
)


class AudioFolder(FileDataset):
    """The audio files in a folder, as dicts of `audio` (a float32 tensor), `sample_rate`, `label` and `path`.

    Args:
        root: A folder, a glob pattern or a URI, or a list of paths, URIs or http(s) URLs.
        sample_rate: The rate to resample to. By default each file keeps its own.
        mono: Give the channels' mean, of shape (time,). Otherwise the shape is (channels, time).
        transform: A function of the audio's tensor, applied last.
    """

    _kind = AUDIO

    def __init__(
        self,
        root: Source,
        *,
        sample_rate: int | None = None,
        mono: bool = True,
        transform: Callable[[torch.Tensor], Any] | None = None,
    ) -> None:
        for module in "soundfile", "soxr", "av":
            require(module, extra="audio")
        if not (transform is None or callable(transform)):
            raise TypeError(f"transform must be a function of the audio's tensor, but got {transform!r}.")
        self.sample_rate = None if sample_rate is None else whole_number("sample_rate", sample_rate)
        self.mono = bool(mono)
        self.transform = transform
        super().__init__(root)

    def _fields(self, file: File, content: bytes) -> Sample:
        with file.decoding():
            samples, rate = decode_audio(content, self.sample_rate, mono=self.mono)
        audio = torch.from_numpy(samples)
        if self.transform is not None:
            audio = self.transform(audio)
        return {"audio": audio, "sample_rate": rate}

    def _settings(self) -> dict[str, Any]:
        return {"sample_rate": self.sample_rate, "mono": self.mono}
