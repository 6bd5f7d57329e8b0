"""An audio file's bytes as float32 samples, by libsndfile where that reads them all, or else by FFmpeg."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ray_torchsource._datasets.media import containers, mp3
from ray_torchsource._datasets.media.cut_off import check_whole, cut_off

MOST_VALUES = 2**30
_BLOCK = 2**18
_READ_BY_LIBSNDFILE = (b"RIFF", b"RIFX", b"RF64", b"FORM", b"NIST", b".snd", b"fLaC", b"OggS")
_OGG_STREAM_START = b"OggS\0\2"
_MOST_PADDING = 4096  # Two frames of AAC at its longest.


def decode_audio(content: bytes, sample_rate: int | None, *, mono: bool) -> tuple[np.ndarray, int]:
    """The samples, of shape (time,) or (channels, time), and their rate.

    Raises:
        OSError: The file is cut off or damaged, or of a kind that is not read.
        ValueError: The sound is too long, or one array cannot hold it.
    """
    import soxr

    check_whole(io.BytesIO(content))
    samples, rate = _by_libsndfile(content, mono) or _by_ffmpeg(content, mono)
    if sample_rate is not None and sample_rate != rate:
        _check_length(samples.size * sample_rate // rate)
        samples = soxr.resample(samples, rate, sample_rate)
        rate = sample_rate
    return np.ascontiguousarray(samples[:, 0] if mono else samples.T), rate


def _by_libsndfile(content: bytes, mono: bool) -> tuple[np.ndarray, int] | None:
    """None for a file that is FFmpeg's to decode, or to refuse."""
    import soundfile

    # It would stop after the first of several Ogg streams, and at its own guess of an MP3's length.
    if not content.startswith(_READ_BY_LIBSNDFILE):
        return None
    if content.startswith(b"OggS") and content.count(_OGG_STREAM_START) > 1:
        return None

    def blocks(file: Any) -> Iterator[np.ndarray]:
        while len(block := file.read(min(_BLOCK, file.frames), "float32", always_2d=True)):
            yield block

    try:
        with soundfile.SoundFile(io.BytesIO(content)) as file:
            samples = _joined(blocks(file), file.channels, mono)
            return (samples, file.samplerate) if 0 < len(samples) == file.frames else None
    except soundfile.LibsndfileError:
        return None


def _by_ffmpeg(content: bytes, mono: bool) -> tuple[np.ndarray, int]:
    with containers.opened(io.BytesIO(content)) as container:
        if not container.streams.audio:
            raise OSError("it holds no sound")
        stream = container.streams.audio[0]
        decoder = containers.decoder_of(stream)
        kind = containers.format_of(container)
        packets = container.demux(stream)
        if kind == "mp3" and decoder.codec.canonical_name == "mp3":
            packets = mp3.whole_frames(packets, content)
        frames = (frame for packet in packets for frame in decoder.decode(packet))
        samples = _joined(_blocks(frames), decoder.channels, mono)
        rate = decoder.sample_rate
        if not rate or not (len(samples) or kind == "wav"):
            raise OSError("it holds no sound")
        announced = round((stream.duration or 0) * stream.time_base * rate)
    if kind == "flac" and len(samples) < announced:
        raise cut_off(f"it has {len(samples):,} samples, and its header announces {announced:,}")
    if kind == "mov" and len(samples) - announced < _MOST_PADDING:  # The encoder filled its last frame up.
        samples = samples[: announced or None]
    return samples, rate


def _blocks(frames: Iterable[Any]) -> Iterator[np.ndarray]:
    """FFmpeg's frames as float32 of shape (time, channels)."""
    import av

    to_floats = av.AudioResampler(format="flt", frame_size=_BLOCK // 4)
    first = None
    for frame in frames:
        form = frame.sample_rate, frame.layout.nb_channels
        first = first or form
        if form != first:
            raise ValueError(f"its sample rate and channels change from {first} to {form}. Split it there")
        frame.pts = None
        for block in to_floats.resample(frame):
            yield block.to_ndarray().reshape(block.samples, -1)
    for block in to_floats.resample(None):
        yield block.to_ndarray().reshape(block.samples, -1)


def _joined(blocks: Iterable[np.ndarray], channels: int, mono: bool) -> np.ndarray:
    kept = []
    values = 0
    for block in blocks:
        if mono and block.shape[1] > 1:
            block = sum(block.T)[:, None] / block.shape[1]  # type: ignore[index]  # Far faster than `mean`.
        values += block.size
        _check_length(values)
        kept.append(block)
    if not kept:
        return np.empty((0, 1 if mono else channels), np.float32)
    return np.concatenate(kept)


def _check_length(values: int) -> None:
    if values > MOST_VALUES:
        raise ValueError(f"it is past the limit of {MOST_VALUES:,} samples. Split it into shorter files")
