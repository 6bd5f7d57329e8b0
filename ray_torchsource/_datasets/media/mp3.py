"""The frames of an MP3 file, which has no container to say where they are or how many."""

from collections.abc import Iterable, Iterator
from typing import Any

from ray_torchsource._datasets.media.cut_off import cut_off

_KILOBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_KILOBITS_AT_LOW_RATES = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_SAMPLE_RATES = (44100, 48000, 32000)
_RATE_DIVISORS = {3: 1, 2: 2, 0: 4}  # By the header's code for MPEG 1, 2 and 2.5.
_LONGEST_FRAME = 1441


def whole_frames(packets: Iterable[Any], content: bytes) -> Iterator[Any]:
    """FFmpeg's packets without the tags and junk between frames. Raises if the file is cut off."""
    import av

    count = 0
    for packet in packets:
        data = bytes(packet)
        length = _frame_length(data[:4])
        if length > len(data) or (0 < len(data) < 4 and data[0] == 0xFF):
            raise cut_off("its last frame is not whole")
        if length or not data:
            count += bool(length)
            yield packet
        elif frame := _frame_at_the_end(data):
            count += 1
            yield av.Packet(frame)
    announced = _announced_frames(content)
    if count < announced - 1:  # Some encoders count the header's own frame.
        raise cut_off(f"it has {count:,} frames, and its header announces {announced:,}")


def _frame_length(header: bytes) -> int:
    """The bytes of the frame that begins so, or 0 if none does."""
    if len(header) < 4 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:
        return 0
    divisor = _RATE_DIVISORS.get(header[1] >> 3 & 3)
    rate_code = header[2] >> 2 & 3
    if divisor is None or rate_code == 3:
        return 0
    rate = _SAMPLE_RATES[rate_code] // divisor
    padding = header[2] >> 1 & 1
    if divisor == 1:
        return 144_000 * _KILOBITS[header[2] >> 4] // rate + padding
    return 72_000 * _KILOBITS_AT_LOW_RATES[header[2] >> 4] // rate + padding


def _frame_at_the_end(data: bytes) -> bytes:
    for start in range(max(len(data) - _LONGEST_FRAME, 0), len(data)):
        if _frame_length(data[start : start + 4]) == len(data) - start:
            return data[start:]
    return b""


def _announced_frames(content: bytes) -> int:
    """By the Xing, Info or VBRI header in the first frame, or 0."""
    start = 0
    while content.startswith(b"ID3", start):
        length = 0
        for byte in content[start + 6 : start + 10]:
            length = length << 7 | byte
        start += 10 + length
    first = content[max(content.find(b"\xff", start), 0) :][:64]
    for at in 13, 21, 36:  # After the side information, whose length depends on the rate and the channels.
        if first[at : at + 4] in (b"Xing", b"Info") and int.from_bytes(first[at + 4 : at + 8]) & 1:
            return int.from_bytes(first[at + 8 : at + 12])
    return int.from_bytes(first[50:54]) if first[36:40] == b"VBRI" else 0
