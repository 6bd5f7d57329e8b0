import os
import pickle
import shutil
import struct
import warnings

import numpy as np
import psutil
import pytest

from ray_torchsource import Nanoset
from tests import SAMPLES

SAMPLE = SAMPLES / "tokenize_v1"
NARROW = [1, 2, 3, 65_535, 5, 6, 7, 8, 9]
WIDE = [1, 2, 3, 65_535, 65_536, 100_000, 7, 8, 9]


def windows(source, **options):
    """The source's samples, in the order in which it stores them."""
    ds = Nanoset(source, **{"sequence_length": 4, **options})
    return [ds[i]["input_ids"].tolist() for i in np.argsort(ds.dataset_sample_index)]


def datatrove(folder, ids, name="a.ds", tokenizer="gpt2", metadata=True):
    from datatrove.pipeline.tokens.tokenizer import TokenizedFile

    options = {"tokenizer_name_or_path": tokenizer, "save_final_metadata": metadata}
    file = TokenizedFile(str(folder), name, token_size=4 if max(ids) > 65_535 else 2, **options)
    file.write(ids[:2], None)
    file.write(ids[2:], None)
    file.close()
    return folder / name


def datatrove_index_only(folder, ids):
    return datatrove(folder, ids, metadata=False)


def datatrove_unnamed(folder, ids):
    return datatrove(folder, ids, tokenizer=None)


def datatrove_megatron(folder, ids):
    from datatrove.pipeline.tokens.megatron_tokenizer import MegatronTokenizedFile

    file = MegatronTokenizedFile(str(folder), "a", token_size=4 if max(ids) > 65_535 else 2)
    file.write(ids[:2])
    file.write(ids[2:])
    file.close()
    return folder / "a.bin"


def npy(folder, ids):
    np.save(folder / "a.npy", np.array(ids, dtype=">u8" if max(ids) > 65_535 else "<u2"))
    return folder / "a.npy"


def llmc(folder, ids):
    magic, version, dtype = (20240801, 7, "<u4") if max(ids) > 65_535 else (20240520, 1, "<u2")
    header = struct.pack("<3i", magic, version, len(ids)).ljust(1024, b"\0")
    (folder / "a.bin").write_bytes(header + np.array(ids, dtype).tobytes())
    return folder / "a.bin"


@pytest.fixture(params=[datatrove, datatrove_index_only, datatrove_unnamed, datatrove_megatron, npy, llmc])
def write(request):
    return request.param


@pytest.mark.parametrize("ids", [NARROW, WIDE])
def test_ids_come_back_unchanged_from_a_file_a_folder_or_a_pattern(tmp_path, write, ids):
    path = write(tmp_path, ids)
    assert windows(path) == windows(tmp_path) == windows(tmp_path / "a*") == [ids[:5], ids[4:]]


def test_a_narrower_dtype_than_the_recorded_one_is_refused(tmp_path, write):
    with pytest.raises(ValueError, match=r"a\.\w+ records its tokens as .* wider than dtype='uint16'"):
        windows(write(tmp_path, WIDE), dtype="uint16")


def test_a_truncated_file_is_refused(tmp_path, write):
    path = write(tmp_path, WIDE)
    os.truncate(path, path.stat().st_size - 8)
    with pytest.raises(ValueError, match=rf"{path.name} .*is truncated"):
        windows(path)


def test_megatrons_own_files_are_read_by_their_prefix(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    for dtype, ids in [(np.uint16, NARROW), (np.int32, WIDE), (np.int64, WIDE)]:
        builder = IndexedDatasetBuilder(str(tmp_path / "v1.5_text.bin"), dtype=dtype)
        builder.add_document(ids[:6], [2, 4])
        builder.add_document(ids[6:], [3])
        builder.finalize(str(tmp_path / "v1.5_text.idx"))
        assert windows(tmp_path / "v1.5_text") == windows(tmp_path / "v1.5_text.idx") == [ids[:5], ids[4:]]


def test_a_truncated_megatron_index_is_refused(tmp_path):
    path = datatrove_megatron(tmp_path, NARROW)
    os.truncate(tmp_path / "a.idx", 50)
    with pytest.raises(ValueError, match=r"a\.idx is truncated"):
        windows(path)


@pytest.mark.parametrize("name", ["c4_input_ids.npy", "train.bin", "bare.ds"])
@pytest.mark.parametrize(("dtype", "ids"), [("uint16", NARROW), ("int32", WIDE)])
def test_a_raw_file_needs_dtype(tmp_path, name, dtype, ids):
    np.array(ids, dtype).tofile(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name} has no header.*pass dtype="):
        windows(tmp_path / name)
    assert windows(tmp_path / name, dtype=dtype) == [ids[:5], ids[4:]]
    os.truncate(tmp_path / name, 17)
    with pytest.raises(ValueError, match=f"{name} has 17 bytes.*truncated"):
        windows(tmp_path / name, dtype=dtype)


def test_in_nanotrons_order_a_folder_is_read_as_datatroves_reader_reads_it(tmp_path):
    from datatrove.utils.dataset import DatatroveFolderDataset

    for number, size in enumerate([23, 10, 31, 17, 5]):
        datatrove(tmp_path, list(range(100 * number, 100 * number + size)), f"{number}.ds")
    theirs = DatatroveFolderDataset(str(tmp_path), 4, filename_pattern="*.ds", shuffle=True)
    assert windows(tmp_path, order="nanotron") == [
        theirs[i]["input_ids"].tolist() for i in range(len(theirs))
    ]


def test_thousands_of_files_share_few_descriptors_and_no_window_crosses_two(tmp_path):
    expected = []
    for number in range(2000):
        ids = list(range(10 * number, 10 * number + number % 8))
        np.array(ids, "<u2").tofile(tmp_path / f"{number:04}.bin")
        expected += [ids[:5]] * (len(ids) >= 5)
    before = psutil.Process().num_fds()
    ds = Nanoset(tmp_path, sequence_length=4, dtype="uint16")
    assert sorted(sample["input_ids"].tolist() for sample in ds.__getitems__(range(len(ds)))) == expected
    assert psutil.Process().num_fds() < before + 200


def test_tokens_past_the_first_four_billion_are_read(tmp_path):
    with open(tmp_path / "sparse.bin", "wb") as file:
        file.seek(2 * 2**32)
        file.write(np.array(NARROW[:5], "<u2").tobytes())
    assert windows(tmp_path, dtype="uint16", stride=2**32) == [[0] * 5, NARROW[:5]]
    (tmp_path / "sparse.bin").unlink()


def test_a_file_that_shrank_since_is_refused_by_a_worker(tmp_path):
    pickled = pickle.dumps(Nanoset(npy(tmp_path, NARROW), sequence_length=4))
    npy(tmp_path, NARROW[:6])
    with pytest.raises(ValueError, match=r"a\.npy is truncated"):
        pickle.loads(pickled)[0]


def test_what_is_no_stream_of_training_tokens_is_refused(tmp_path):
    np.save(tmp_path / "train.npy", np.zeros((9, 9), dtype=np.int32))
    (tmp_path / "val.bin").write_bytes(struct.pack("<256i", 20240522, 1, *[0] * 254))
    (tmp_path / "empty").mkdir()
    for name, message in [
        ("train.npy", r"shape \(9, 9\)"),
        ("val.bin", "evaluation questions"),
        ("", "holds several splits"),
        ("empty", r"holds no \.ds"),
        ("absent", "absent is no token file"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            windows(tmp_path / name)


def test_mixing_tokenizers_is_pointed_out(tmp_path, caplog):
    windows([datatrove(tmp_path, NARROW), datatrove(tmp_path, NARROW, "b.ds", tokenizer="llama")])
    assert "different tokenizers" in caplog.text


@pytest.mark.parametrize(
    ("sizes", "stride", "share"),
    [
        ([1200] * 10, None, "14.6%"),
        ([1200] * 10, 100, "6.2%"),
        ([4097, 1000], None, "19.6%"),
        ([200_000], None, None),
        ([8192], 4096, None),
    ],
)
def test_a_warning_gives_the_share_of_tokens_that_fill_no_window(tmp_path, caplog, sizes, stride, share):
    for number, ids in enumerate(np.split(np.arange(sum(sizes), dtype=np.uint32), np.cumsum(sizes)[:-1])):
        np.save(tmp_path / f"{number}.npy", ids)
    read = np.unique(windows(tmp_path, sequence_length=1024, stride=stride))
    if share is None:
        assert caplog.messages == []
    else:
        (line,) = caplog.messages
        assert line.startswith(f"{share} of the tokens in {tmp_path} are never read")
        assert f"({sum(sizes) - len(read):,} of {sum(sizes):,})" in line


@pytest.mark.parametrize("name", ["", "hello", "hello_input_ids.npy"])
def test_output_of_version_1_still_opens(name):
    # "Hello world", and then "Hello again, world", in GPT-2's ids.
    assert windows(SAMPLE / name, sequence_length=2) == [
        [15496, 995, 50256],
        [15496, 757, 11],
        [11, 995, 50256],
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2.*Upgrade"),
        ('"complete": true', '"complete": false', "hello is unfinished"),
        ('"shards"', "shards", "is damaged"),
    ],
)
@pytest.mark.parametrize("name", ["", "hello"])
def test_newer_unfinished_or_damaged_output_is_refused(tmp_path, name, old, new, message):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    manifest = tmp_path / "hello.tokenize.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        windows(tmp_path / name, sequence_length=2)
