"""Opening a media file with PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

# Without playlists, through which a file could have FFmpeg open other files and URLs.
_FORMATS = "aac,aiff,asf,au,avi,flac,flv,matroska,mov,mp3,mpegts,nistsphere,ogg,wav"


@contextmanager
def opened(file: IO[bytes]) -> Iterator[Any]:
    """The file's container, from its start. Any error of FFmpeg's inside the block becomes an `OSError`."""
    import av

    file.seek(0)
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    try:
        with av.open(file, "r", container_options=options, metadata_errors="replace") as container:
            yield container
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        raise OSError(
            f"it is cut off, damaged, or of a format that is not read ({error.strerror})"
        ) from error


def format_of(container: Any) -> str:
    """One of `_FORMATS`: "mov" stands for MP4 too, and "matroska" for WebM."""
    return container.format.name.partition(",")[0]


def decoder_of(stream: Any) -> Any:
    """It has no threads: the workers run in parallel, and a threaded decoder hangs after a fork."""
    if stream.codec_context is None:
        raise OSError("FFmpeg has no decoder for its codec")
    stream.codec_context.thread_count = 1
    return stream.codec_context
