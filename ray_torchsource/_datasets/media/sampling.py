"""The first frame in each interval of a video, decoding no more than those frames need.

Decoding is nearly all of the cost, and reading packets next to none. So the packets' times say which
frames are wanted, and a packet is decoded only once a wanted frame turns out to need it. The frames that
come out are checked against that plan. Where they differ, the rest is taken from decoding every packet.
"""

import math
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from itertools import islice
from typing import IO, Any

from ray_torchsource._datasets.media import containers
from ray_torchsource._datasets.media.cut_off import check_whole, cut_off
from ray_torchsource._datasets.media.packets import CODECS, Role, Roles

# The formats whose packets state when they are shown. The others state only when they are decoded.
_WITH_TIMES = ("mov", "matroska", "mpegts", "flv", "ogg")
_LOOKAHEAD = 32  # Packets. They come in the order of decoding, in which a frame may be this much too early.
_MOST_HELD_BYTES = 2**24
_MOST_HELD_PACKETS = 2048
_MILLISECOND = Fraction(1, 1000)

TimedFrame = tuple[Any, Fraction]  # A PyAV frame, and its seconds after the first.


class _Unplanned(Exception):
    """The video's packets do not foretell its frames."""


class _Intervals:
    """Numbers the intervals of 1 / fps seconds."""

    def __init__(self, fps: float, time_base: Fraction) -> None:
        self._fps = Fraction(fps).limit_denominator(10**6)
        # Matroska and FLV round to milliseconds, which may put a frame just before its interval.
        self._slack = _MILLISECOND * Fraction(99, 100) if time_base == _MILLISECOND else Fraction(0)
        per_tick = time_base * self._fps
        lead = self._slack * self._fps
        self._denominator = math.lcm(per_tick.denominator, lead.denominator)
        self._per_tick = int(per_tick * self._denominator)
        self._lead = int(lead * self._denominator)

    def of_ticks(self, ticks: int) -> int:
        """As `of`, in whole numbers. This runs for every packet, where fractions cost a tenth of decoding."""
        return (ticks * self._per_tick + self._lead) // self._denominator

    def of(self, seconds: Fraction) -> int:
        return math.floor((seconds + self._slack) * self._fps)


def sampled_frames(file: IO[bytes], fps: float | None) -> Iterator[TimedFrame]:
    """With an `fps` of None, every frame. A file that is cut off raises before its first."""
    check_whole(file)
    last = -1  # The interval of the last frame that was given.
    with containers.opened(file) as container:
        stream = _video_stream(container)
        if fps is None:
            yield from _every_frame(container, stream)
            return
        intervals = _Intervals(fps, stream.time_base)
        try:
            for frame, seconds in _Plan(container, stream, intervals).frames():
                last = intervals.of(seconds)
                yield frame, seconds
            return
        except _Unplanned:
            pass
    with containers.opened(file) as container:
        for frame, seconds in _every_frame(container, _video_stream(container)):
            if intervals.of(seconds) > last:
                last = intervals.of(seconds)
                yield frame, seconds


def _video_stream(container: Any) -> Any:
    for stream in container.streams.video:
        if not stream.disposition & stream.disposition.attached_pic:  # That is a cover.
            containers.decoder_of(stream)
            return stream
    raise OSError("it holds no video")


def _packets(container: Any, stream: Any) -> Iterator[Any]:
    # In a transport stream the mark only means a gap in a counter, as where two were joined.
    is_checked = containers.format_of(container) != "mpegts"
    for packet in container.demux(stream):
        if packet.is_corrupt and is_checked:
            raise cut_off("a frame is not whole")
        if packet.size:
            yield packet


def _decoded(stream: Any, packet: Any) -> list[Any]:
    """The frames that a packet completes. None gives all that the decoder still holds."""
    frames = stream.codec_context.decode(packet)
    if any(frame.is_corrupt for frame in frames):
        raise OSError("one of its frames is damaged")
    return frames


def _every_frame(container: Any, stream: Any) -> Iterator[TimedFrame]:
    def frames() -> Iterator[Any]:
        for packet in _packets(container, stream):
            yield from _decoded(stream, packet)
        yield from _decoded(stream, None)

    has_times = containers.format_of(container) in _WITH_TIMES
    period = 1 / Fraction(stream.guessed_rate or stream.average_rate or 25)
    origin = None
    seconds = -period
    for frame in frames():
        ticks = frame.pts if has_times else frame.dts
        if ticks is None:
            seconds += period
        else:
            stated = ticks * stream.time_base
            if origin is None or stated - origin < seconds - 1:  # Joined recordings each start anew.
                origin = stated - (seconds + period)
            seconds = max(seconds, stated - origin)
        yield frame, seconds
    if seconds < 0:
        raise OSError("it holds no frame")


class _Plan:
    """One pass over a video, which decodes only what the wanted frames need."""

    def __init__(self, container: Any, stream: Any, intervals: _Intervals) -> None:
        codec = stream.codec_context.codec.canonical_name
        if codec not in CODECS or containers.format_of(container) not in _WITH_TIMES:
            raise _Unplanned
        self._stream = stream
        self._time_base = stream.time_base
        self._packets = self._in_order(_packets(container, stream))
        self._roles = Roles(codec, stream.codec_context.extradata)
        self._intervals = intervals
        self._origin = 0
        self._wanted: dict[int, int] = {}  # The earliest time so far in each interval that is still to come.
        self._last_interval = -1
        self._last_time = -math.inf

    def frames(self) -> Iterator[TimedFrame]:
        held: list[Any] = []  # Packets that a wanted frame may yet need.
        held_bytes = 0
        for packet, is_wanted in self._planned_packets():
            roles = self._roles.of(packet)
            if roles - {Role.SETTINGS} == {Role.RESTART} and held:
                held.clear()
                held_bytes = 0
                yield from self._chosen(None)
                self._stream.codec_context.flush_buffers()
            if roles == {Role.DISPOSABLE} and not is_wanted:
                continue
            held.append(packet)
            held_bytes += packet.size
            is_full = held_bytes > _MOST_HELD_BYTES or len(held) > _MOST_HELD_PACKETS
            if is_wanted or is_full or Role.SETTINGS in roles:
                for needed in held:
                    yield from self._chosen(needed)
                held.clear()
                held_bytes = 0
        yield from self._chosen(None)
        if self._wanted:
            raise _Unplanned

    @staticmethod
    def _in_order(packets: Iterator[Any]) -> Iterator[Any]:
        latest = -math.inf
        for packet in packets:
            if packet.pts is None or (packet.dts is not None and packet.dts < latest):
                raise _Unplanned
            if packet.dts is not None:
                latest = packet.dts
            yield packet

    def _planned_packets(self) -> Iterator[tuple[Any, bool]]:
        """Each packet, and whether no other that is known by then comes earlier in its interval."""
        first = list(islice(self._packets, _LOOKAHEAD))
        # The packets before an edit list's start are decoded, but never shown.
        while len(first) < _MOST_HELD_PACKETS and any(packet.is_discard for packet in first[-_LOOKAHEAD:]):
            if (packet := next(self._packets, None)) is None:
                break
            first.append(packet)
        shown = [packet.pts for packet in first if not packet.is_discard]
        if not shown:
            raise _Unplanned
        self._origin = min(shown)
        ahead = deque((packet, self._note(packet)) for packet in first)
        while ahead:
            if (packet := next(self._packets, None)) is not None:
                ahead.append((packet, self._note(packet)))
            packet, interval = ahead.popleft()
            yield packet, self._wanted.get(interval) == packet.pts

    def _note(self, packet: Any) -> int:
        """Adds a packet to the plan, and gives its interval."""
        interval = self._intervals.of_ticks(packet.pts - self._origin)
        if packet.is_discard:
            return interval
        if packet.pts < max(self._origin, self._last_time):
            raise _Unplanned
        if interval > self._last_interval:
            self._wanted[interval] = min(packet.pts, self._wanted.get(interval, packet.pts))
        return interval

    def _chosen(self, packet: Any) -> Iterator[TimedFrame]:
        for frame in _decoded(self._stream, packet):
            # Each half of an interlaced frame may be a packet of its own.
            if frame.pts is None or frame.pts < self._last_time or frame.interlaced_frame:
                raise _Unplanned
            self._last_time = frame.pts
            ticks = frame.pts - self._origin
            interval = self._intervals.of_ticks(ticks)
            if interval == self._last_interval and ticks >= 0:
                continue
            if min(self._wanted.values(), default=None) != frame.pts:
                raise _Unplanned
            del self._wanted[interval]
            self._last_interval = interval
            yield frame, ticks * self._time_base
