"""Whether an audio or video file holds all that its headers announce.

Decoders take half a file for a shorter clip, and some take its length from the file's size. So this reads
the container's own sizes, which needs no decoding.
"""

import os
import re
import struct
from typing import IO, Literal

# A program that writes to a pipe cannot know a 32-bit size, and states one of about 2 or 4 GiB.
_PLACEHOLDERS = (range(0x7F00_0000, 0x8000_0100), range(0xFFFF_FF00, 2**32))
_MP4_FIRST_BOXES = (b"ftyp", b"styp", b"moov", b"mdat", b"free", b"skip", b"wide")
_MATROSKA_SEGMENT = 0x18538067
_CHUNK_NAME = re.compile(rb"[ -~]{4}")
_FLV_SIZE = re.compile(rb"\0\x08filesize\0(.{8})", re.DOTALL)
_OGG_TAIL = 2**17  # The longest page, and as much again for tags that were added after it.


def cut_off(how: str) -> OSError:
    return OSError(f"it is cut off ({how}). Copy or record it again")


def check_whole(file: IO[bytes]) -> None:
    """Raises an `OSError` for a file that is cut off. A format that states no sizes passes."""
    size = file.seek(0, os.SEEK_END)
    announced = _announced_size(file, size)
    file.seek(0)
    if announced > size:
        raise cut_off(f"it has {size:,} bytes, and its headers announce at least {announced:,}")


def _announced_size(file: IO[bytes], size: int) -> int:
    head = _read(file, 0, 1024)
    magic = head[:4]
    if magic == b"RIFF" and head[8:12] == b"AVI ":
        return _end_of_avi(file, size)
    if magic == b"RIFF":
        return _end_of_chunk(file, size, b"data", "little")
    if magic == b"RIFX":
        return _end_of_chunk(file, size, b"data", "big")
    if magic == b"FORM":
        return _end_of_chunk(file, size, b"SSND", "big")
    if magic == b"RF64":
        return int.from_bytes(head[20:28], "little") + 8
    if magic == b"NIST":
        return _end_of_sphere(head)
    if magic == b".snd":
        length = int.from_bytes(head[8:12])
        return 0 if _is_placeholder(length) else int.from_bytes(head[4:8]) + length
    if magic == b"OggS":
        return _end_of_ogg(file, size)
    if magic == b"\x1a\x45\xdf\xa3":
        return _end_of_matroska(file, size)
    if magic == b"\x30\x26\xb2\x75":  # ASF, of Windows Media: a header, and then the data.
        data = int.from_bytes(head[16:24], "little")
        return data + int.from_bytes(_read(file, min(data, size) + 16, 8), "little")
    if magic == b"FLV\1":
        return _end_of_flv(file, size, head)
    if head[4:8] in _MP4_FIRST_BOXES:
        return _end_of_mp4(file, size)
    return _end_of_transport_stream(head, size)


def _read(file: IO[bytes], start: int, length: int) -> bytes:
    file.seek(start)
    return file.read(length)


def _is_placeholder(length: int) -> bool:
    return any(length in placeholders for placeholders in _PLACEHOLDERS)


def _end_of_chunk(file: IO[bytes], size: int, name: bytes, order: Literal["little", "big"]) -> int:
    """Of the chunk that holds a WAV's or an AIFF's sound. Writers often get the whole file's size wrong."""
    start = 12
    while start + 8 <= size:
        header = _read(file, start, 8)
        length = int.from_bytes(header[4:], order)
        if header[:4] == name:
            return 0 if _is_placeholder(length) else start + 8 + length
        if not _CHUNK_NAME.match(header):  # The decoder may know this writer's quirk.
            return 0
        start += 8 + length + length % 2
    return start + 8


def _end_of_avi(file: IO[bytes], size: int) -> int:
    """A large one is several RIFF chunks in a row."""
    end = 0
    while end < size and (header := _read(file, end, 8))[:4] == b"RIFF":
        length = int.from_bytes(header[4:], "little")
        if _is_placeholder(length):
            return 0
        end += 8 + length + length % 2
    return end


def _end_of_sphere(head: bytes) -> int:
    fields = {name: int(value) for name, value in re.findall(rb"(\w+) -(?:i|s\d) (\d+)\n", head)}
    if b"embedded-" in head:  # It is compressed.
        return 0
    values = fields.get(b"sample_count", 0) * fields.get(b"channel_count", 1)
    return len(head) + values * fields.get(b"sample_n_bytes", 1)


def _end_of_ogg(file: IO[bytes], size: int) -> int:
    start = max(size - _OGG_TAIL, 0)
    tail = _read(file, start, _OGG_TAIL)
    at = tail.rfind(b"OggS\0")
    page = tail[at:]
    if at < 0 or len(page) < 27 or not page[5] & 4:
        raise cut_off("it lacks the page that ends an Ogg stream")
    segments = page[26]
    return start + at + 27 + segments + sum(page[27 : 27 + segments])


def _end_of_mp4(file: IO[bytes], size: int) -> int:
    """Of its last box of media. Phones append data of their own, which is no box."""
    start = 0
    end = 0
    while start + 8 <= size:
        header = _read(file, start, 16)
        length = int.from_bytes(header[:4])
        if length == 1:
            length = max(int.from_bytes(header[8:]), 16)
        if length < 8:  # It runs to the file's end.
            break
        start += length
        if header[4:8] in (b"moov", b"mdat"):
            end = start
        elif header[4:8] == b"moof":  # A fragment's media follows it.
            end = start + 8
    return end


def _end_of_matroska(file: IO[bytes], size: int) -> int:
    """Steps over the segment's elements, and into any that was recorded live and so has no stated size."""
    start = 0
    end = size
    while start < end:
        header = _read(file, start, 12).ljust(12, b"\1")
        name_bytes = 9 - header[0].bit_length()
        if name_bytes > 4 or not header[name_bytes]:
            raise cut_off(f"its content breaks off after {start:,} bytes")
        length_bytes = 9 - header[name_bytes].bit_length()
        unstated = 2 ** (7 * length_bytes) - 1
        length = int.from_bytes(header[name_bytes : name_bytes + length_bytes]) & unstated
        start += name_bytes + length_bytes
        if length == unstated:
            continue
        if int.from_bytes(header[:name_bytes]) != _MATROSKA_SEGMENT:
            start += length
        elif start + length > size:
            return start + length
        elif length:
            end = start + length
    return start


def _end_of_flv(file: IO[bytes], size: int, head: bytes) -> int:
    """By the size in its metadata, or else by its tags."""
    if stated := _FLV_SIZE.search(head):
        (length,) = struct.unpack(">d", stated[1])
        if size < length < 2**63:
            return int(length)
    start = 13
    while start < size:
        header = _read(file, start, 4)
        if not header[0]:  # No kind of tag has this number.
            raise cut_off(f"its content breaks off after {start:,} bytes")
        start += 15 + int.from_bytes(header[1:])
    return start


def _end_of_transport_stream(head: bytes, size: int) -> int:
    """Its packets have one length, and a mark in one place. 0 for a file of another format."""
    for length, mark in (188, 0), (192, 4):
        if len(head) > 2 * length and set(head[mark::length]) == {0x47}:
            return size + -size % length
    return 0
