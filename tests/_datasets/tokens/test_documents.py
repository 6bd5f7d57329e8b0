"""`positions=True`, `split`, and a run that goes on with other sources."""

import struct
from itertools import accumulate, islice

import numpy as np
import pytest
from torch.utils.data import DataLoader

import ray_torchsource as rts

LENGTHS = [3, 1, 9, 2, 2, 14, 5]
END = 50256
# A document's tokens are 100, 101 and so on, so each tells its own position.
DOCUMENTS = [list(range(100, 100 + length)) for length in LENGTHS]


def datatrove(folder):
    from datatrove.pipeline.tokens.tokenizer import TokenizedFile

    file = TokenizedFile(str(folder), "a.ds", token_size=2)
    for document in DOCUMENTS:
        file.write(document, None)
    file.close()


def megatron(folder):
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(str(folder / "a.bin"), np.uint16)
    for document in DOCUMENTS:
        for sentence in filter(None, (document[:2], document[2:])):
            builder.add_item(torch.tensor(sentence))
        builder.end_document()
    builder.finalize(str(folder / "a.idx"))


def ended(folder):
    np.save(folder / "a.npy", np.concatenate([[*document[:-1], END] for document in DOCUMENTS]))


def llmc(folder):
    header = struct.pack("<3i", 20240520, 1, sum(LENGTHS)).ljust(1024, b"\0")
    tokens = np.concatenate([[END, *document[1:]] for document in DOCUMENTS])
    (folder / "a.bin").write_bytes(header + tokens.astype("<u2").tobytes())


@pytest.mark.parametrize("write", [datatrove, megatron, ended, llmc])
def test_positions_restart_at_each_document_and_at_the_windows_start(write, tmp_path):
    write(tmp_path)
    blend, starts = (
        rts.Nanoset(tmp_path, sequence_length=6, stride=1, positions=True),
        [0, *accumulate(LENGTHS)],
    )
    for index in range(len(blend)):
        first = blend.source_of(index)[1]
        expected = [at - max(first, *(s for s in starts if s <= at)) for at in range(first, first + 7)]
        assert blend[index]["position_ids"].tolist() == expected


def test_a_last_token_that_is_no_end_token_is_not_taken_for_one(tmp_path):
    np.save(path := tmp_path / "a.npy", [*range(20), 7, 8, 9])
    with pytest.raises(ValueError, match="pass eos_token_id"):
        rts.Nanoset(path, sequence_length=22, positions=True)
    sample = rts.Nanoset(path, sequence_length=22, positions=True, eos_token_id=19)[0]
    assert sample["position_ids"].tolist() == [*range(20), 0, 1, 2]


@pytest.fixture
def paths(tmp_path):
    for number in range(3):
        np.save(tmp_path / f"{number}.npy", np.arange(number * 10_000, number * 10_000 + 4000))
    return sorted(tmp_path.iterdir())


@pytest.mark.parametrize("options", [{}, {"stride": 3}, {"order": "nanotron"}])
def test_the_parts_of_a_split_share_no_token_and_keep_the_weights(options, paths):
    blend = rts.Nanoset(paths[:2], dataset_weights=[3, 1], sequence_length=8, num_samples=4000, **options)
    parts = blend.split(0.8, 0.1, 0.1)
    tokens = [
        {int(token) for index in range(len(part)) for token in part[index]["input_ids"]} for part in parts
    ]
    assert [len(part) for part in parts] == [3200, 400, 400] and len(set().union(*tokens)) == sum(
        map(len, tokens)
    )
    assert abs(np.bincount(parts[1].dataset_index)[0] - 300) < 15


@pytest.mark.parametrize(
    ("fractions", "words"), [((0.5, 0.4), "add up to 1"), ((0.9999, 0.0001), "none of them")]
)
def test_a_split_that_cannot_be_made_is_refused(fractions, words, paths):
    with pytest.raises(ValueError, match=words):
        rts.Nanoset(paths, sequence_length=8).split(*fractions)


def test_a_run_goes_on_with_other_weights_and_a_source_in_front(paths):
    def loader(weights):
        return rts.setup_dataloader(DataLoader(rts.Nanoset(weights, sequence_length=4, num_samples=1200), 10))

    first, second = loader({paths[1]: 1, paths[2]: 1}), loader({paths[0]: 1, paths[2]: 1, paths[1]: 2})
    seen = list(islice(first, 40))
    second.load_state_dict(first.state_dict())
    starts = [int(start) for batch in [*seen, *second] for start in batch["input_ids"][:, 0]]
    assert len(set(starts)) == len(starts) == 1200 and sum(start < 10_000 for start in starts) == 200
