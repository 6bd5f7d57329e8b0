"""Copies of an image file without the metadata that can keep Pillow from its pixels."""

import re
from collections.abc import Iterator

from ray_torchsource._datasets.images import jpeg

_PNG_START = b"\x89PNG\r\n\x1a\n"
# Only chunks known by name are dropped, since an unknown one may be a damaged palette.
_PNG_METADATA = (b"iCCP", b"eXIf", b"tEXt", b"zTXt", b"iTXt", b"gAMA", b"cHRM", b"sRGB", b"pHYs", b"tIME")
_PNG_ORIENTATION_TEXTS = (b"XML:com.adobe.xmp\0", b"Raw profile type exif\0", b"exif\0")
_JPEG_EXIF_OR_XMP = 0xE1
# APP0 and APP14 are missing here, since they say how to read the colours.
_JPEG_METADATA = (*range(0xE1, 0xEE), 0xEF, 0xFE)
_WEBP_METADATA = (b"EXIF", b"XMP ", b"ICCP")
# An entry of the table of items: its version, flags, number and protection, and then its type.
_AVIF_EXIF_ITEM = re.compile(rb"(infe\x02.{7})Exif", re.DOTALL)


def with_less_metadata(content: bytes) -> Iterator[bytes]:
    """The file with no metadata but its orientation, and then with none. No copy repeats the one before."""
    previous = content
    for keep_orientation in (True, False):
        plainer = _stripped(content, keep_orientation)
        if plainer != previous:
            yield plainer
        previous = plainer


def _stripped(content: bytes, keep_orientation: bool) -> bytes:
    if content.startswith(_PNG_START):
        return _stripped_png(content, keep_orientation)
    if content.startswith(jpeg.START):
        return _stripped_jpeg(content, keep_orientation)
    if content.startswith(b"RIFF") and content[8:12] == b"WEBP" and not keep_orientation:
        return _stripped_webp(content)
    if content[4:8] == b"ftyp":
        # A decoder skips an item of unknown type. AVIF keeps its orientation outside the EXIF block.
        return _AVIF_EXIF_ITEM.sub(rb"\1skip", content, count=1)
    return content


def _stripped_png(content: bytes, keep_orientation: bool) -> bytes:
    kept = [_PNG_START]
    at = len(_PNG_START)
    while at < len(content):
        # A chunk is its length, its type, its data and a checksum.
        end = at + 12 + int.from_bytes(content[at : at + 4])
        kind = content[at + 4 : at + 8]
        may_turn = kind == b"eXIf" or content.startswith(_PNG_ORIENTATION_TEXTS, at + 8)
        if kind not in _PNG_METADATA or (keep_orientation and may_turn):
            kept.append(content[at:end])
        at = end
    return b"".join(kept)


def _stripped_jpeg(content: bytes, keep_orientation: bool) -> bytes:
    kept = [jpeg.START]
    at = len(jpeg.START)
    while at + 4 <= len(content) and content[at] == 0xFF and not content.startswith(jpeg.SCAN, at):
        end = at + 2 + int.from_bytes(content[at + 2 : at + 4])
        kind = content[at + 1]
        if kind not in _JPEG_METADATA or (keep_orientation and kind == _JPEG_EXIF_OR_XMP):
            kept.append(content[at:end])
        at = end
    kept.append(content[at:])
    return b"".join(kept)


def _stripped_webp(content: bytes) -> bytes:
    kept = [b"WEBP"]
    at = 12
    while at < len(content):
        length = int.from_bytes(content[at + 4 : at + 8], "little")
        end = at + 8 + length + length % 2
        if content[at : at + 4] not in _WEBP_METADATA:
            kept.append(content[at:end])
        at = end
    body = b"".join(kept)
    return b"RIFF" + len(body).to_bytes(4, "little") + body
