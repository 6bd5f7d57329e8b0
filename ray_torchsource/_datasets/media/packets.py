"""What a video's packet means to the others, read from its headers without decoding it."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

CODECS = ("h264", "hevc", "vp8", "vp9", "av1")
_START_CODE = re.compile(b"\0\0\1(.)", re.DOTALL)
# The types of NAL units, from the standards' tables.
_H264_SLICE = 1
_H264_IDR_SLICE = 5
_H264_NOTES = {6, 9, 12}  # SEI, a delimiter, and filler.
_HEVC_IDR_SLICES = {19, 20}
_HEVC_SLICES = set(range(22))
_HEVC_NOTES = {35, 38, 39, 40, 62, 63}  # The same, and Dolby Vision's data.


class Role(Enum):
    RESTART = auto()  # No picture from here on needs an earlier one.
    REFERENCE = auto()  # Later pictures may need this one.
    DISPOSABLE = auto()  # None does.
    SETTINGS = auto()  # It may change the decoder for good, or is not understood, so it is always decoded.


class Roles:
    """Tells the role of each packet of one stream, in order.

    A container's mark for a keyframe will not do for H.264 and HEVC, where the pictures after one may still
    need those before it.
    """

    def __init__(self, codec: str, extradata: bytes | None) -> None:
        self._codec = codec
        self._length_bytes = 0  # Of the length before each NAL unit, or 0 where start codes part them.
        if codec in ("h264", "hevc") and extradata and extradata[0] == 1:
            at = 4 if codec == "h264" else 21
            self._length_bytes = (int.from_bytes(extradata[at : at + 1]) & 3) + 1

    def of(self, packet: Any) -> set[Role]:
        if self._codec not in ("h264", "hevc"):
            return {Role.RESTART if packet.is_keyframe else Role.REFERENCE}
        role_of = _h264_role if self._codec == "h264" else _hevc_role
        roles = {role for header in self._headers(memoryview(packet)) if (role := role_of(header))}
        return roles or {Role.SETTINGS}

    def _headers(self, data: memoryview) -> Iterator[int | None]:
        """The first byte of each NAL unit, and None where the packet is damaged."""
        if not self._length_bytes:
            yield from (match[1][0] for match in _START_CODE.finditer(data))
            return
        start = 0
        while start < len(data):
            length = int.from_bytes(data[start : start + self._length_bytes])
            start += self._length_bytes
            if not 0 < length <= len(data) - start:
                yield None
                return
            yield data[start]
            start += length


def _h264_role(header: int | None) -> Role | None:
    if header is None:
        return Role.SETTINGS
    kind = header & 0x1F
    if kind == _H264_IDR_SLICE:
        return Role.RESTART
    if kind == _H264_SLICE:
        return Role.REFERENCE if header & 0x60 else Role.DISPOSABLE
    return None if kind in _H264_NOTES else Role.SETTINGS


def _hevc_role(header: int | None) -> Role | None:
    """None is disposable, since a higher temporal layer may use even a "non-reference" picture."""
    if header is None:
        return Role.SETTINGS
    kind = header >> 1 & 0x3F
    if kind in _HEVC_IDR_SLICES:
        return Role.RESTART
    if kind in _HEVC_SLICES:
        return Role.REFERENCE
    return None if kind in _HEVC_NOTES else Role.SETTINGS
