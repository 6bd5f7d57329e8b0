"""Audio and video files, as FFmpeg writes them."""

import io
import os
from fractions import Fraction

import av
import numpy as np


class Pipe:
    """An output in which a writer cannot go back to fill in sizes."""

    def __init__(self, file):
        self.write = file.write


def tones(rate, seconds=1):
    times = np.arange(rate * seconds) / rate
    return (0.4 * np.sin(2 * np.pi * np.outer([440, 300], times * (1 + times)))).astype(np.float32)


def audio(container, codec, rate=16_000, *, seconds=1, piped=False, **options):
    file = io.BytesIO()
    with av.open(Pipe(file) if piped else file, "w", container, options) as output:
        stream = output.add_stream(codec, rate, {"strict": "experimental"}, layout="stereo", bit_rate=96_000)
        frame = av.AudioFrame.from_ndarray(tones(rate, seconds), "fltp", "stereo")
        frame.sample_rate = rate
        frame.pts = 0
        output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


def video(
    container="mp4",
    codec="libx264",
    *,
    times=range(75),
    rate=25,
    piped=False,
    muxing=None,
    turn=None,
    **options,
):
    """A texture that drifts, so that each frame differs and is predicted. `times` count frames."""
    texture = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    file = io.BytesIO()
    with av.open(Pipe(file) if piped else file, "w", container, muxing) as output:
        options = {name.replace("_", "-"): value for name, value in options.items()}
        stream = output.add_stream(codec, rate, options, width=64, height=48)
        stream.codec_context.thread_count = 1
        if turn is not None:
            stream.set_display_rotation(**turn)
        for time in times:
            frame = av.VideoFrame.from_ndarray(np.roll(texture, time, 1) // 2 + time % 128, "rgb24")
            frame.pts = time
            frame.time_base = 1 / Fraction(rate)
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    if codec == "libsvtav1" and hasattr(os, "sched_setscheduler"):
        # As root, this encoder gives its caller real-time priority, which would starve all other tests.
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    return file.getvalue()
