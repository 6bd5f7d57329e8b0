"""What the commands under test name as tests.cli.factories:NAME."""

import itertools

import numpy as np


class Numbers:
    def __init__(self, bad=()):
        self.bad = bad

    def __len__(self):
        return 50

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError(f"cannot open {index}.jpg")
        return np.full(2, index, np.float32), index % 3


def damaged():
    return Numbers(bad=(20, 41))


def endless():
    print("chatter")
    return ({"n": n} for n in itertools.count())


def sharded(shard_index, num_shards):
    return range(shard_index, 20, num_shards)


def as_often_as_its_label(sample):
    values, label = sample
    return [{"x": values}] * label


def missing_data():
    raise FileNotFoundError("no folder /data/photos")


def interrupted():
    raise KeyboardInterrupt


def linear():
    import torch

    return torch.nn.Linear(2, 1, bias=False)


def tripling():
    model = linear()
    model.weight.data.fill_(1.5)
    return model


def name(dataset, index):
    return f"n{index}"


def halved(output, batch):
    return {"half": output[:, 0] / 2}


def shifted(samples):
    import torch

    doubles = np.stack([x + label for x, label in samples], dtype=np.float64)
    return {"x": torch.from_numpy(doubles), "other": unshifted(samples)}


def unshifted(samples):
    import torch

    return torch.from_numpy(np.stack([x for x, _ in samples]))


def same(output, batch):
    return output


def not_five(output, batch):
    assert 15 not in output
    return output


def with_a_gap():
    return (None if index == 25 else Numbers()[index] for index in range(50))


def first_ten():
    return [Numbers()[index] for index in range(10)]


in_memory = [1, 2, 3]
empty = []
mixed = [{"n": 1, "object": {1, 2}, "none": None, "tags": []}]


def lines(file):
    return {"lines": len(file.readlines())}


def number(sample):
    return {"number": int(sample["cls"])}


def described(model, batch, samples):
    outputs = model(batch[0].float()).flatten().tolist()
    return [f"{output:g} of {sample[1]}" for output, sample in zip(outputs, samples, strict=True)]


def labels_of(batch):
    return batch[1]
