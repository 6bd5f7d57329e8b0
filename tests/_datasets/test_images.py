import io
import pickle
import time

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from pyarrow import fs
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import ray_torchsource as rts
from ray_torchsource._datasets.images.decoding import decode_image
from ray_torchsource._datasets.images.resizing import resized_crop
from ray_torchsource._store.identity import of_dataset

PIXELS = np.random.default_rng(0).integers(0, 256, (30, 44, 3), np.uint8)
PHOTO = Image.fromarray(PIXELS).resize((132, 90), Image.BICUBIC)


def saved(image, kind, orientation=None, **options):
    if orientation:
        (options.setdefault("exif", Image.Exif()))[0x0112] = orientation
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def torchvisions(content, resize=None, crop=None):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGBA").convert("RGB")
    image = transforms.Resize(resize)(image) if resize else image
    return transforms.PILToTensor()(transforms.CenterCrop(crop)(image) if crop else image)


def distance(one, other):
    assert (one.shape, one.dtype) == (other.shape, torch.uint8)
    return (one.int() - other.int()).abs().max().item()


FILES = {
    "plain.JPG": saved(PHOTO, "JPEG"),
    "grey.jpeg": saved(PHOTO.convert("L"), "JPEG"),
    "cmyk.jpg": saved(PHOTO.convert("CMYK"), "JPEG"),
    "progressive.Jpg": saved(PHOTO, "JPEG", progressive=True),
    "xmp.jpg": saved(PHOTO, "JPEG", xmp=b'<rdf:Description tiff:Orientation="6"/>', comment=b"\xff\xda"),
    "unconverted.jpg": saved(PHOTO, "JPEG", keep_rgb=True),
    "padded.jpg": saved(PHOTO, "JPEG")[:-2] + b"\0\1\2" * 9 + b"\xff\xd9",
    "palette.PNG": saved(PHOTO.convert("P"), "PNG", transparency=b"\x80" * 9),
    "alpha.png": saved(PHOTO.convert("LA"), "PNG"),
    "bits.png": saved(PHOTO.convert("1"), "PNG"),
    "misnamed.jpg": saved(PHOTO, "PNG"),
    "lossy.WebP": saved(PHOTO, "WEBP"),
    **{f"turned{n}.jpg": saved(PHOTO, "JPEG", n) for n in range(1, 9)},
    **{f"turned.{kind}": saved(PHOTO, kind, 6) for kind in ("png", "webp", "tiff")},
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize(("options", "most"), [({}, 0), ({"resize": 64, "crop": 56}, 2)])
def test_every_kind_of_file_gives_torchvisions_upright_pixels(options, most, tmp_path):
    samples = list(rts.ImageFolder(write(tmp_path, FILES), **options))
    assert [sample["path"] for sample in samples] == sorted(FILES) and "label" not in samples[0]
    for sample in samples:
        assert distance(sample["image"], torchvisions(FILES[sample["path"]], **options)) <= most, sample[
            "path"
        ]


sides = st.integers(1, 150)


@given(
    st.none() | sides | st.tuples(sides, sides),
    st.none() | st.tuples(sides, sides),
    st.sampled_from([0, 1, 6]),
)
def test_any_resize_and_crop_is_within_2_of_torchvisions(resize, crop, orientation):
    content = saved(PHOTO, "JPEG", orientation)
    assert (
        distance(decode_image(content, resize, crop, draft=False), torchvisions(content, resize, crop)) <= 2
    )


@given(st.tuples(sides, sides), st.tuples(sides, sides), st.tuples(sides, sides), st.sampled_from([3, 4]))
@example((20, 30), (40, 40), (1, 20), 4)  # The crop ends at the old length of each axis.
def test_even_black_and_white_noise_is_resized_to_within_2(stored, size, crop, depth):
    pixels = np.random.default_rng(0).integers(0, 2, (*stored, depth), np.uint8) * 255
    content = saved(Image.fromarray(pixels[..., :3]), "BMP")
    assert distance(resized_crop(pixels, size, crop), torchvisions(content, size, crop)) <= 2


@pytest.mark.parametrize("name", ["bicubic", "lanczos", "nearest"])
def test_other_interpolations_give_torchvisions_pixels_and_another_identity(name, tmp_path):
    write(tmp_path, {file: FILES[file] for file in ("plain.JPG", "turned6.jpg", "palette.PNG")})
    photos = rts.ImageFolder(tmp_path, resize=64, crop=56, interpolation=name)
    resize = transforms.Resize(64, transforms.InterpolationMode(name))
    for sample in photos:
        upright = transforms.ToPILImage()(torchvisions(FILES[sample["path"]]))
        expected = transforms.PILToTensor()(transforms.CenterCrop(56)(resize(upright)))
        assert distance(sample["image"], expected) == 0
    default = of_dataset(rts.ImageFolder(tmp_path, resize=64, crop=56))
    assert default.difference(of_dataset(photos)) == "the dataset's interpolation"
    # Job folders store these parts.
    assert [part.name.split()[-1] for part in default.parts] == ["transform", "resize", "crop", "draft"]


def test_16_bits_are_scaled_and_a_draft_is_close(tmp_path):
    deep = saved(Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257), "PNG")
    assert decode_image(deep, None, None, draft=False).tolist() == [PIXELS[..., 0].tolist()] * 3
    exact, draft = (
        decode_image(FILES["turned6.jpg"], 20, None, draft=draft).float() for draft in (False, True)
    )
    assert 0 < (exact - draft).abs().mean() < 12


def test_the_order_and_the_labels_are_torchvisions(tmp_path):
    names = ["b/2.png", "b/10.png", "b/z/1.png", "b/0/9.png", "a-x/1.png", "a/1.png", "B/1.png"]
    write(tmp_path, dict.fromkeys(names, FILES["alpha.png"]) | {"a/notes.txt": b""})
    expected = datasets.ImageFolder(tmp_path)
    write(tmp_path, {"a/._1.png": b"", ".thumbs/1.png": b"", "__MACOSX/a/1.png": b""})
    photos = rts.ImageFolder(tmp_path, transform=lambda image: image.shape)
    assert [(str(tmp_path / s["path"]), s["label"]) for s in photos] == expected.samples
    assert (photos.classes, photos[-1]["image"]) == (expected.classes, (3, 90, 132))
    assert [(s["path"], s["label"]) for s in rts.ImageFolder(tmp_path / "[b]*/1*.png")] == [("b/10.png", 3)]


def test_a_cut_off_file_and_a_huge_one_are_bad_samples(tmp_path):
    huge = bytearray(FILES["plain.JPG"])
    at = huge.index(b"\xff\xc0") + 5
    huge[at : at + 4] = (13_000).to_bytes(2) * 2
    cut = {f"cut.{kind}": saved(PHOTO, kind)[:-500] for kind in ("jpeg", "png", "webp")}
    write(tmp_path / "in", {**cut, "huge.jpg": bytes(huge), "empty.png": b"", "good.jpg": FILES["plain.JPG"]})
    result = rts.export(
        rts.ImageFolder(tmp_path / "in", resize=8), tmp_path / "out", max_errors=9, engine="local"
    )
    assert set(result.failed) == {*cut, "huge.jpg", "empty.png"} and result.rows == 1
    assert "past the limit of 150,000,000" in result.failed["huge.jpg"]


@pytest.mark.parametrize(
    ("root", "options", "words"),
    [
        ("no", {}, "does not exist"),
        ("", {}, "holds no image"),
        ("", {"resize": 0}, "resize"),
        ("", {"interpolation": "cubic"}, "one of 'bilinear', 'bicubic'"),
        ("", {"crop": (1, 2, 3)}, "crop"),
    ],
)
def test_a_mistake_is_named(root, options, words, tmp_path):
    with pytest.raises((OSError, ValueError), match=words):
        rts.ImageFolder(tmp_path / root, **options)


def test_images_on_s3_reach_forked_workers_and_a_job_follows_their_changes(s3, tmp_path):
    filesystem, path = fs.FileSystem.from_uri(uri := s3.uri("images"))

    def put(name, content):
        with filesystem.open_output_stream(f"{path}/{name}") as file:
            file.write(content)

    for n in range(20):
        put(f"{'ab'[n % 2]}/{n:02d}.jpg", FILES["plain.JPG"])
    photos = pickle.loads(pickle.dumps(rts.ImageFolder(uri, crop=8)))
    batches = list(DataLoader(photos, batch_size=10, num_workers=2))
    assert torch.equal(batches[1]["image"][9], torchvisions(FILES["plain.JPG"], crop=8))
    assert [batch["label"].tolist() for batch in batches] == [[0] * 10, [1] * 10]
    assert rts.predict(torch.nn.Flatten(), photos, tmp_path / "out", engine="local").rows == 20
    put("a/04.jpg", FILES["grey.jpeg"])
    result = rts.predict(torch.nn.Flatten(), rts.ImageFolder(uri, crop=8), tmp_path / "out", engine="local")
    assert (result.rows, result.new_rows) == (20, 1)


def test_the_summary_and_inspect_suggest_it_where_pil_decodes(tmp_path):
    from ray_torchsource._ray.read.planning import make_plan
    from ray_torchsource._reading.options import ReadOptions

    write(tmp_path, {f"a/{n}.jpg": FILES["plain.JPG"] for n in range(9)})
    photos = datasets.ImageFolder(tmp_path, transforms.PILToTensor())
    report = rts.predict(torch.nn.Flatten(), photos, engine="local").report()
    assert "ray_torchsource.ImageFolder" in report.advice_by_phase["decoding"]
    assert any(
        "ray_torchsource.ImageFolder" in line for line in make_plan(lambda: photos, ReadOptions()).advice
    )
    photos.transform = lambda image: time.sleep(0.02) or transforms.PILToTensor()(image)
    assert not any(
        "ImageFolder" in a.partition(" ")[2] for a in make_plan(lambda: photos, ReadOptions()).advice
    )
