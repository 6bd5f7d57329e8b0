"""Which samples a shard holds, and which shards are refused."""

import bz2
import gzip
import lzma
import os
import shutil
import subprocess
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ray_torchsource as rts
from ray_torchsource._datasets.tar.members import BadArchive
from ray_torchsource._datasets.tar.scanning import scan
from tests._datasets.tar.shards import by_webdataset, every, numbered, packed

DEEP = "/".join(["a-folder-of-some-length"] * 5)
NAMES = ["001", "cats/002", "v1.2/003", f"{DEEP}/004", "größe/猫 005", "x" * 150]
needs_gnu_tar = pytest.mark.skipif(
    not shutil.which("tar") or b"GNU" not in subprocess.check_output(["tar", "--version"]),
    reason="needs GNU tar",
)


@pytest.fixture
def dataset_of(tmp_path):
    def build(content):
        (tmp_path / "s.tar").write_bytes(content)
        return rts.TarDataset(tmp_path / "s.tar")

    return build


def scanned(content):
    return scan(lambda start, length: content[start : start + length], len(content))


def special(name, kind):
    info = tarfile.TarInfo(name)
    info.type = kind
    info.linkname = "a.txt" if kind in (tarfile.SYMTYPE, tarfile.LNKTYPE) else ""
    return info, b""


def test_shards_from_webdatasets_writer(tmp_path):
    import webdataset

    with webdataset.ShardWriter(str(tmp_path / "%02d.tar"), maxcount=4, verbose=0) as writer:
        for n in range(10):
            writer.write({"__key__": f"n{n % 4}", "cls": n, "json": {"n": n}, "seg.bin": os.urandom(300 * n)})
    dataset = rts.TarDataset(tmp_path)
    expected = by_webdataset(*sorted(tmp_path.iterdir()))
    assert len(expected) == 10
    assert every(dataset) == list(dataset) == expected
    assert dataset[-1] == expected[-1]
    assert dataset.__getitems__([7, 0, 7, -2]) == [expected[n] for n in (7, 0, 7, -2)]
    assert repr(dataset) == "TarDataset(3 shards, 10 samples)"


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_shards_from_tarfile(dataset_of, tmp_path, format, caplog):
    files = [("README", b"no ending"), ("__meta__/a.json", b"{}"), special("d.dir", tarfile.DIRTYPE)]
    for n, name in enumerate(NAMES[:-1] if format == tarfile.USTAR_FORMAT else NAMES):
        files += [(f"{name}.JPG", os.urandom(511 + n)), special(f"{name}.link", tarfile.SYMTYPE)]
        files += [("LICENSE", b"between"), (f"{name}.seg.png", b"")]
    samples = every(dataset_of(packed(files, format)))
    assert samples == by_webdataset(tmp_path / "s.tar")
    assert [list(sample) for sample in samples[:5]] == [["key", "jpg", "seg.png"]] * 5
    assert f"{len(samples)} members are links" in caplog.text


@needs_gnu_tar
@pytest.mark.parametrize(
    "options",
    ["--format=gnu", "--format=oldgnu", "--format=posix", "-b128", "-Hposix --pax-option=comment=x"],
)
def test_shards_from_the_tar_command(tmp_path, options):
    for name in NAMES:
        (tmp_path / "files" / name).parent.mkdir(parents=True, exist_ok=True)
        for ending in "jpg", "cls":
            (tmp_path / "files" / f"{name}.{ending}").write_bytes(os.urandom(700))
    command = ["tar", "--sort=name", *options.split(), "-cf", "s.tar", "-C", "files", "."]
    subprocess.run(command, cwd=tmp_path, check=True)
    samples = every(rts.TarDataset(tmp_path / "s.tar"))
    assert samples == by_webdataset(tmp_path / "s.tar")
    assert sorted(sample["key"] for sample in samples) == sorted(f"s.tar/{name}" for name in NAMES)


@needs_gnu_tar
@pytest.mark.parametrize("format", ["gnu", "posix"])
def test_a_sparse_member_is_refused(tmp_path, format):
    with (tmp_path / "a.bin").open("wb") as file:
        file.truncate(2**20)
    subprocess.run(["tar", "-S", "-H", format, "-cf", "s.tar", "a.bin"], cwd=tmp_path, check=True)
    with pytest.raises(ValueError, match="without --sparse"):
        rts.TarDataset(tmp_path / "s.tar")


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_member_of_more_than_8_gib(tmp_path, format):
    info = tarfile.TarInfo("large.bin")
    info.size = 9 * 2**30
    with (tmp_path / "s.tar").open("wb") as file:
        file.write(info.tobuf(format))
        file.seek(info.size, os.SEEK_CUR)
        file.write(packed([("small.txt", b"after")]))
    assert rts.TarDataset(tmp_path)[1] == {"key": "s.tar/small", "txt": b"after"}


@given(
    st.dictionaries(
        st.text("ab/é _-", min_size=1, max_size=120).map(lambda name: f"n{name}n"),
        st.dictionaries(st.sampled_from(["jpg", "CLS", "a.b", ""]), st.integers(0, 20_000), min_size=1),
        min_size=1,
        max_size=6,
    ),
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
)
def test_any_shard_reads_as_in_webdataset(tmp_path, samples, format):
    files = [
        (f"{name}.{field}", os.urandom(size))
        for name, fields in samples.items()
        for field, size in fields.items()
    ]
    path = tmp_path / f"{os.urandom(8).hex()}.tar"
    path.write_bytes(packed(files, format))
    assert every(rts.TarDataset(path)) == by_webdataset(path)


def test_hidden_files_are_no_samples_and_split_none(dataset_of):
    names = ["d/.DS_Store", "d/._a.cls", "d/a.cls", "d/._a.jpg", "d/a.jpg"]
    assert every(dataset_of(packed((name, b"1") for name in names))) == [
        {"key": "s.tar/d/a", "cls": b"1", "jpg": b"1"}
    ]


def test_a_name_that_is_not_utf_8_has_a_key_of_valid_text(dataset_of):
    dataset = dataset_of(packed([("caf\udce9.t\udce9", b"1")], tarfile.GNU_FORMAT))
    assert every(dataset) == [{"key": "s.tar/./caf%E9", "t\\xe9": b"1"}]


def test_a_name_that_comes_again_gets_a_key_of_its_own(dataset_of):
    dataset = dataset_of(packed((f"{name}.txt", bytes([n])) for n, name in enumerate("ababa")))
    keys = ["s.tar/a", "s.tar/b", "s.tar/a.2", "s.tar/b.2", "s.tar/a.3"]
    assert every(dataset) == [{"key": key, "txt": bytes([n])} for n, key in enumerate(keys)]


def test_a_sample_whose_files_lie_apart_is_refused(dataset_of):
    with pytest.raises(ValueError, match=r"between 'a.jpg' and 'a.cls'.*--sort=name"):
        dataset_of(packed((name, b"1") for name in ["a.jpg", "b.jpg", "a.cls", "b.cls"]))


@pytest.mark.parametrize("name", ["a.JPG", "a.key"])
def test_a_field_that_is_taken_spoils_only_its_sample(dataset_of, name):
    dataset = dataset_of(packed([("a.jpg", b"1"), (name, b"2"), ("b.jpg", b"3")]))
    assert dataset[1] == {"key": "s.tar/b", "jpg": b"3"}
    with pytest.raises(ValueError, match=f"'{name}' in .*s.tar cannot be the field"):
        dataset[0]


@pytest.mark.parametrize("name", ["s.tar", "s.tar.gz", "s.TGZ"])
@pytest.mark.parametrize(("module", "command"), [(gzip, "gunzip"), (bz2, "bunzip2"), (lzma, "unxz")])
def test_a_compressed_shard_is_refused_with_the_fix(tmp_path, name, module, command):
    (tmp_path / "plain.tar").write_bytes(numbered(range(2)))
    (tmp_path / name).write_bytes(module.compress(numbered(range(2))))
    with pytest.raises(ValueError, match=f"{name} is compressed.*`{command}`"):
        rts.TarDataset(tmp_path)


def test_a_shard_that_is_cut_anywhere_is_refused_unless_only_padding_is_missing():
    content = packed([("a.txt", b"1" * 600), ("é" * 80 + ".txt", bytes(1024)), ("c.txt", b"")])
    whole = scanned(content)
    for size in range(0, len(content), 64):
        if size >= whole.stops[-1] + 512:
            assert scanned(content[:size]) == whole
        else:
            with pytest.raises(BadArchive, match="is cut off"):
                scanned(content[:size])


def test_a_wrong_byte_in_any_header_is_refused():
    content = packed([("a.txt", b""), ("b.txt", b"")])
    for position in range(512, 1024):
        damaged = bytearray(content)
        damaged[position] ^= 0x41
        if position != 512 + 155:  # It lies after the checksum's end, and counts as a space.
            with pytest.raises(BadArchive, match="is damaged"):
                scanned(bytes(damaged))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (numbered(range(3))[:1536], "is cut off: it stops after 1,536 bytes"),
        (numbered(range(30))[:1536].ljust(len(numbered(range(30))), b"\0"), "is cut off: it has only zeros"),
        (numbered(range(3)) * 2, "goes on after the zeros"),
        (b"<html>" * 200, "is no tar file: it begins with b'<html>"),
        (packed([("README", b"")]), "No shard holds a sample"),
    ],
    ids=["short", "zeros", "joined", "html", "empty"],
)
def test_a_refusal_names_the_shard_and_leaves_no_index_of_a_part(dataset_of, content, message):
    for _ in range(2):
        with pytest.raises(ValueError, match=message) as raised:
            dataset_of(content)
        assert "s.tar" in str(raised.value)
