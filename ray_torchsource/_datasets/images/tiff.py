"""What a TIFF's tags say: which page is the picture, and how its values are stored."""

import io
from contextlib import suppress

from PIL import ExifTags, ImageFile, ImagePalette, TiffImagePlugin, TiffTags
from PIL.TiffImagePlugin import ImageFileDirectory_v2, TiffImageFile

Tag = ExifTags.Base

_BIG_TIFF = 43
_PREVIEW_OR_MASK = 0b101  # Bits of the tag NewSubfileType.
_UNSIGNED = 1
_SIGNED = 2
_FLOAT = 3
_KINDS_OF_NUMBER = {_UNSIGNED: "unsigned", _SIGNED: "signed", _FLOAT: "float"}
_WHITE_IS_ZERO = 0
_SEPARATE_PLANES = 2
_IN_NATIVE_ORDER = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}


def only_page(content: bytes) -> int:
    """The number of the one page that is neither a preview nor a mask. Several such pages are an error."""
    pages = [number for number, tags in enumerate(_directories(content)) if _is_page(tags)]
    if len(pages) > 1:
        raise ValueError(
            f"it is a TIFF of {len(pages):,} pages, and a sample holds one image. "
            "Save each page as a file of its own."
        )
    return pages[0] if pages else 0


def prepare(image: TiffImageFile, page: int) -> None:
    """Turns to a page, and corrects what Pillow would get wrong in loading it."""
    image.seek(page)

    # Pillow follows these pointers to further metadata as it loads, and fails if they are junk.
    exif = image.getexif()
    for pointer in TiffTags.TAGS_V2_GROUPS:
        if pointer in exif:
            del exif[pointer]

    # libtiff returns numbers in this machine's byte order, but Pillow reads these kinds in the file's.
    tile = image.tile[0]
    if tile.codec_name == "libtiff" and raw_mode(tile) in _IN_NATIVE_ORDER:
        image.tile = [with_raw_mode(tile, _IN_NATIVE_ORDER[raw_mode(tile)])]

    # Some writers put 8-bit colours into the 16-bit palette, and Pillow makes all of those black.
    colours = image.tag_v2.get(Tag.ColorMap)
    if image.mode in ("P", "PA") and colours and max(colours) < 256:
        image.palette = ImagePalette.raw("RGB;L", bytes(colours))


def raw_mode(tile: ImageFile._Tile) -> str:
    """Pillow's name for the layout of a tile's bytes, such as `RGB;16B`. A PNG has tiles too."""
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def with_raw_mode(tile: ImageFile._Tile, mode: str) -> ImageFile._Tile:
    if isinstance(tile.args, tuple):
        return tile._replace(args=(mode, *tile.args[1:]))
    return tile._replace(args=mode)


def bits(image: TiffImageFile) -> int:
    return image.tag_v2.get(Tag.BitsPerSample, (1,))[0]


def is_signed(image: TiffImageFile) -> bool:
    return image.tag_v2.get(Tag.SampleFormat, (_UNSIGNED,))[0] == _SIGNED


def is_white_at_zero(image: TiffImageFile) -> bool:
    return image.tag_v2.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO


def has_separate_planes(image: TiffImageFile) -> bool:
    return image.tag_v2.get(Tag.PlanarConfiguration) == _SEPARATE_PLANES


def describe(content: bytes) -> str:
    """The first page's layout in brackets, for an error message. It is empty if the tags cannot be read."""
    with suppress(Exception):
        tags = _directories(content)[0]
        channels = tags.get(Tag.SamplesPerPixel, 1)
        depth = tags.get(Tag.BitsPerSample, (1,))[0]
        kind = _KINDS_OF_NUMBER.get(tags.get(Tag.SampleFormat, (_UNSIGNED,))[0], "complex or untyped")
        code = tags.get(Tag.Compression, 1)
        compression = TiffImagePlugin.COMPRESSION_INFO.get(code, f"{code}, which is unknown")
        return f" (channels: {channels}, values: {depth}-bit {kind}, compression: {compression})"
    return ""


def _is_page(tags: ImageFileDirectory_v2) -> bool:
    kind = tags.get(Tag.NewSubfileType, 0)
    return not (isinstance(kind, int) and kind & _PREVIEW_OR_MASK)


def _directories(content: bytes) -> list[ImageFileDirectory_v2]:
    """The tags of each image in the file. Pillow's own count fails on one that it cannot decode."""
    header = content[:16] if content[2] == _BIG_TIFF else content[:8]
    file = io.BytesIO(content)
    found: dict[int, ImageFileDirectory_v2] = {}
    offset = ImageFileDirectory_v2(header).next
    while offset and offset < len(content) and offset not in found:
        tags = ImageFileDirectory_v2(header)
        file.seek(offset)
        tags.load(file)
        if Tag.ImageWidth not in tags:  # Some writers leave junk as the last pointer.
            break
        found[offset] = tags
        offset = tags.next
    return list(found.values())
