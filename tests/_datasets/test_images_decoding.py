"""No image loses its content in silence. Deep files are written by OpenCV or byte by byte, not by Pillow."""

import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageFile, PngImagePlugin

import ray_torchsource as rts
from ray_torchsource._datasets.images import frames

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")

COLOUR = np.random.default_rng(0).integers(0, 256, (24, 36, 3), np.uint8)
COLOUR[0, :2] = [[0, 0, 0], [255, 255, 255]]
GREY = COLOUR[..., 0]
PHOTO = Image.fromarray(COLOUR)


@pytest.fixture
def read(tmp_path):
    """Gives the rows of RGB pixels that ImageFolder makes of a file's bytes."""

    def pixels(content):
        (tmp_path / "image.png").write_bytes(content)
        return rts.ImageFolder(tmp_path)[0]["image"].permute(1, 2, 0).numpy()

    return pixels


def assert_shows(pixels, expected, within=0):
    if expected.ndim == 2:
        expected = np.dstack([expected] * 3)
    assert pixels.shape == expected.shape
    assert np.abs(pixels.astype(int) - expected).max() <= within


def saved(image, kind, **options):
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def pillows(content):
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))


def by_opencv(values, ending):
    if values.ndim == 3:
        values = values[..., [2, 1, 0, 3][: values.shape[2]]]
    return cv2.imencode(ending, values)[1].tobytes()


def tiff(values, order="<", deflate=False, planar=False, tags=None):
    """A TIFF of one page. `tags` adds or replaces tags by number."""
    values = np.atleast_3d(values).astype(values.dtype.newbyteorder(order))
    height, width, channels = values.shape
    strips = [plane.tobytes() for plane in (values.transpose(2, 0, 1) if planar else [values])]
    if deflate:
        strips = [zlib.compress(strip) for strip in strips]
    lengths = [len(strip) for strip in strips]
    entries = {
        256: [width],
        257: [height],
        258: [8 * values.itemsize] * channels,
        259: [8 if deflate else 1],
        262: [2 if channels >= 3 else 1],
        273: [8 + sum(lengths[:number]) for number in range(len(strips))],
        277: [channels],
        278: [height],
        279: lengths,
        284: [2 if planar else 1],
        339: [{"u": 1, "i": 2, "f": 3}[values.dtype.kind]] * channels,
    } | (tags or {})
    body = b"".join(strips)
    directory = struct.pack(f"{order}H", len(entries))
    for tag, numbers in sorted(entries.items()):
        field = struct.pack(f"{order}{len(numbers)}I", *numbers)
        if len(numbers) > 1:
            body += field
            field = struct.pack(f"{order}I", 8 + len(body) - len(field))
        directory += struct.pack(f"{order}HHI", tag, 4, len(numbers)) + field
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return header + body + directory + bytes(4)


def chunk(kind, data):
    return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)


def with_chunk(png, extra, before=b"IDAT"):
    at = png.index(before) - 4
    return png[:at] + extra + png[at:]


def with_exif(kind, block):
    """PHOTO with any bytes as its EXIF block."""
    if kind == "PNG":
        return with_chunk(saved(PHOTO, kind), chunk(b"eXIf", block))
    if kind == "AVIF":  # Its writer refuses junk.
        exif = Image.Exif()
        exif[0x010E] = "x" * 99
        sound = exif.tobytes()[6:]
        return saved(PHOTO, kind, exif=exif).replace(sound, block.ljust(len(sound), b"\xff"))
    return saved(PHOTO, kind, exif=b"Exif\0\0" + block)


DEEP_WRITERS = {
    "png": lambda values: by_opencv(values, ".png"),
    "lzw tiff": lambda values: by_opencv(values, ".tif"),
    "pnm": lambda values: by_opencv(values, ".pnm"),
    "tiff": tiff,
    "big-endian tiff": lambda values: tiff(values, ">"),
    "big-endian deflated tiff": lambda values: tiff(values, ">", deflate=True),
}


@pytest.mark.parametrize("writer", DEEP_WRITERS)
@pytest.mark.parametrize("picture", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_any_depth_stored_in_16_bits_gives_the_picture(read, writer, picture, bits):
    step = 2 ** (bits - 8)
    values = picture.astype(np.uint16) * step + step // 2
    assert_shows(read(DEEP_WRITERS[writer](values)), picture)


@pytest.mark.parametrize("ending", [".png", ".tif"])
def test_an_opaque_16_bit_alpha_does_not_darken_dim_colours(read, ending):
    values = np.dstack([COLOUR.astype(np.uint16) * 16, np.full(GREY.shape, 65535, np.uint16)])
    assert_shows(read(by_opencv(values, ending)), COLOUR)


def test_16_bit_grey_with_alpha_gives_the_picture(read):
    values = np.dstack([GREY, np.full(GREY.shape, 65535)]).astype(">u2")
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 36, 24, 16, 4, 0, 0, 0))
    rows = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in values)))
    assert_shows(read(b"\x89PNG\r\n\x1a\n" + header + rows + chunk(b"IEND", b"")), GREY)


@pytest.mark.parametrize("order", "<>")
def test_16_bit_planes_give_the_picture_or_say_why_not(read, order):
    dim = COLOUR.astype(np.uint16)
    assert_shows(read(tiff(dim, order, planar=True)), COLOUR)
    assert_shows(read(tiff(dim * 256, order, planar=True, deflate=True)), COLOUR)
    with pytest.raises(ValueError, match="a plane for each colour"):
        read(tiff(dim, order, planar=True, deflate=True))


NUMBERS = {
    "int32 to 255": GREY.astype(np.int32),
    "int32 to 24 bits": GREY.astype(np.int32) << 16,
    "signed 16 bits": GREY.astype(np.int16) * 10 - 1000,
    "signed 8 bits": (GREY.astype(np.int16) - 128).astype(np.int8),
    "a narrow band of 16 bits": GREY.astype(np.uint16) + 30_000,
    "floats to 1": GREY.astype(np.float32) / 255,
    "floats to 255": GREY.astype(np.float32),
    "floats to 3": GREY.astype(np.float32) / 85,
    "floats around 0": GREY.astype(np.float32) / 127.5 - 1,
    "tiny floats": GREY.astype(np.float32) * 1e-9,
}


@pytest.mark.parametrize("name", NUMBERS)
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("deflate", [False, True])
def test_signed_and_float_values_give_the_picture(read, name, order, deflate):
    assert_shows(read(tiff(NUMBERS[name], order, deflate)), GREY)


def test_other_layouts_of_tiff_give_the_picture(read):
    deep = GREY.astype(np.uint16) * 16
    assert_shows(read(tiff(GREY.astype(np.uint32) << 24)), GREY)
    assert_shows(read(tiff(deep, tags={262: [0]})), 255 - GREY)  # White is zero.
    assert_shows(read(tiff(GREY, tags={262: [3], 320: [*range(256)] * 3})), GREY)  # An 8-bit palette.
    assert_shows(read(tiff(COLOUR.astype(np.uint16), tags={274: [6]})), np.rot90(COLOUR, -1))


def test_a_deep_image_keeps_its_contrast_where_it_can(read):
    pale = GREY // 2 + 100
    assert_shows(read(tiff(pale.astype(np.float32) / 255)), pale)
    assert_shows(read(by_opencv(pale.astype(np.uint16) * 257, ".png")), pale)
    assert_shows(read(by_opencv(GREY.astype(np.uint16) % 5, ".png")), GREY % 5)  # A mask of labels.


@pytest.mark.parametrize(
    ("dtype", "odd", "words"),
    [
        (np.float32, np.nan, "1 of its 864 values are NaN or infinite"),
        (np.float32, -np.inf, "NaN or infinite"),
        (np.float32, -3.4e38, "far from the rest"),
        (np.int16, -9999, "far from the rest"),
        (np.uint16, 65535, "from 0 to 65535 would merge into 3 levels"),
    ],
)
def test_values_that_8_bits_cannot_show_are_a_bad_sample(read, dtype, odd, words):
    values = GREY.astype(dtype)
    values[5, 5] = odd
    with pytest.raises(ValueError, match=words):
        read(tiff(values))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(("ink", "paper"), [("black", "white"), ("white", "black"), ("navy", "white")])
def test_a_picture_in_the_alpha_channel_alone_is_drawn(read, kind, ink, paper):
    image = Image.new("RGB", PHOTO.size, ink)
    image.putalpha(Image.fromarray(GREY))
    expected = Image.alpha_composite(Image.new("RGBA", PHOTO.size, paper), image).convert("RGB")
    assert_shows(read(saved(image, kind)), np.asarray(expected), within=4 if kind == "WEBP" else 1)


def test_alpha_alone_is_drawn_from_grey_palettes_16_bits_and_optimised_files(read):
    black = np.zeros_like(GREY)
    assert_shows(read(saved(np.dstack([black, GREY]), "PNG")), 255 - GREY)
    assert_shows(read(by_opencv(np.dstack([black] * 3 + [GREY]).astype(np.uint16), ".png")), 255 - GREY)
    indexed = Image.fromarray(GREY)
    indexed.putpalette(bytes(768))
    assert_shows(read(saved(indexed, "PNG", transparency=bytes(range(256)))), 255 - GREY)
    white_where_visible = np.where(GREY > 0, 255, 0).astype(np.uint8)
    assert_shows(read(saved(np.dstack([white_where_visible, GREY]), "PNG")), GREY)


def test_alpha_is_dropped_where_the_colours_hold_a_picture(read):
    assert_shows(read(saved(np.dstack([COLOUR, GREY]), "PNG")), COLOUR)
    shape = np.where(GREY > 99, 255, 0).astype(np.uint8)
    red_on_black = np.dstack([shape, 0 * shape, 0 * shape])
    assert_shows(read(saved(np.dstack([red_on_black, shape]), "PNG")), red_on_black)


def test_cmyk_and_lab_give_their_colours(read):
    inks = np.dstack([255 - COLOUR, np.zeros_like(GREY)])
    assert_shows(read(tiff(inks, tags={262: [5]})), COLOUR)
    assert_shows(read(tiff(inks.astype(np.uint16) * 16, tags={262: [5]})), COLOUR)
    # sRGB's red, white and black under D50, with signed a and b.
    lab = np.array([[[138, 81, 70], [255, 0, 0], [0, 0, 0]]], np.uint8)
    expected = np.array([[[255, 0, 0], [255, 255, 255], [0, 0, 0]]])
    assert_shows(read(tiff(lab, tags={262: [8]})), expected, within=6)


def test_a_tiff_of_several_pages_is_a_bad_sample(read):
    with pytest.raises(ValueError, match="TIFF of 3 pages"):
        read(saved(PHOTO, "TIFF", save_all=True, append_images=[PHOTO.rotate(9), PHOTO.rotate(90)]))


@pytest.mark.parametrize("preview_first", [False, True])
def test_a_tiffs_preview_is_no_page(read, preview_first):
    page = PHOTO.copy()
    page.encoderinfo = {"tiffinfo": {254: 0}}
    preview = PHOTO.resize((9, 6))
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    first, second = (preview, page) if preview_first else (page, preview)
    assert_shows(
        read(saved(first, "TIFF", save_all=True, append_images=[second], **first.encoderinfo)), COLOUR
    )


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF"])
def test_an_animation_gives_its_first_frame_with_a_warning_unless_that_is_blank(read, kind, caplog):
    frames._warn_once.cache_clear()
    content = saved(PHOTO, kind, save_all=True, append_images=[PHOTO.rotate(90)])
    for _ in range(2):
        assert_shows(read(content), pillows(content))
    assert caplog.text.count("only the first frame") == 1
    with pytest.raises(ValueError, match="first frame is one flat colour"):
        read(saved(Image.new("RGB", PHOTO.size), kind, save_all=True, append_images=[PHOTO]))


def test_an_mpo_gives_its_main_photo_without_a_warning(read, caplog):
    content = saved(PHOTO, "MPO", save_all=True, append_images=[PHOTO.rotate(90)])
    assert_shows(read(content), pillows(saved(PHOTO, "JPEG")))
    assert not caplog.text


BAD_EXIF = {
    "junk": b"this is no EXIF block",
    "cut in the header": b"II*\0\x08",
    "cut in a tag": b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0",
    "a pointer to nowhere": b"MM\0*\xff\xff\xff\xf0",
    "a resolution of one byte": b"II*\0\x08\0\0\0\x02\0"
    + struct.pack("<HHIIHHIII", 0x011A, 7, 1, 1, 0x0128, 3, 1, 2, 0),
}


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "JPEG", "AVIF"])
@pytest.mark.parametrize("fault", BAD_EXIF)
def test_a_bad_exif_block_leaves_the_pixels_unrotated(read, kind, fault):
    assert_shows(read(with_exif(kind, BAD_EXIF[fault])), pillows(saved(PHOTO, kind)))


def test_a_file_that_ends_inside_its_metadata_or_points_to_none_gives_its_pixels(read):
    png = saved(PHOTO, "PNG")
    assert_shows(read(with_chunk(png, chunk(b"eXIf", bytes(99)), before=b"IEND")[:-50]), COLOUR)
    assert_shows(read(with_chunk(png, chunk(b"eXIf", bytes(99))[:-4] + b"junk")), COLOUR)
    assert_shows(read(with_exif("WEBP", bytes(99))[:-50]), pillows(saved(PHOTO, "WEBP")))
    assert_shows(read(tiff(COLOUR, tags={34665: [2**31], 40965: [9]})), COLOUR)


@pytest.mark.parametrize("before", [b"IDAT", b"IEND"])
@pytest.mark.parametrize(
    ("kind", "head"), [(b"iCCP", b"p\0\0"), (b"zTXt", b"t\0\0"), (b"iTXt", b"t\0\1\0\0\0")]
)
def test_a_large_profile_or_text_leaves_a_png_readable_and_upright(read, kind, head, before):
    exif = Image.Exif()
    exif[0x0112] = 6
    large = chunk(kind, head + zlib.compress(bytes(1_500_000)))
    content = with_chunk(saved(PHOTO, "PNG", exif=exif), large, before)
    assert_shows(read(content), np.rot90(COLOUR, -1))
    assert (PngImagePlugin.MAX_TEXT_CHUNK, ImageFile.LOAD_TRUNCATED_IMAGES) == (2**20, False)
    with pytest.raises(ValueError, match="too large"):  # The user's own Pillow is as strict as it was.
        pillows(content)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM"])
def test_a_file_that_is_cut_off_in_its_pixels_stays_a_bad_sample(read, kind):
    content = saved(PHOTO, kind, icc_profile=bytes(99))
    for length in (30, len(content) // 2, len(content) - 60):
        with pytest.raises(OSError, match=f"cannot read this {kind} file"):
            read(content[:length])


def test_a_damaged_palette_is_not_dropped_as_metadata(read):
    with pytest.raises(OSError, match="cannot read this PNG file"):
        read(saved(PHOTO.convert("P"), "PNG").replace(b"PLTE", b"pLTE"))


@pytest.mark.parametrize("frame", [b"\xff\xc0", b"\xff\xc1"])
def test_a_12_bit_jpeg_is_named(read, frame):
    content = saved(PHOTO, "JPEG").replace(b"\xff\xc0\0\x11\x08", frame + b"\0\x11\x0c")
    with pytest.raises(OSError, match=r"image.png could not be decoded: .*JPEG.*12-bit.*convert"):
        read(content)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (tiff(GREY.astype(np.float64)), "64-bit float"),
        (tiff(COLOUR.astype(np.float32)), "channels: 3, values: 32-bit float"),
        (tiff(np.dstack([COLOUR] * 3)), "channels: 9"),
        (tiff(GREY, tags={259: [34712]}), "compression: 34712, which is unknown"),
        (tiff(GREY, tags={259: [8]}), "compression: tiff_adobe_deflate"),
        (b"<html>Not found</html>", "22 bytes are no image"),
        (b"", "0 bytes are no image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_pillow_cannot_decode_names_the_cause(read, content, words):
    with pytest.raises(OSError, match=words):
        read(content)
