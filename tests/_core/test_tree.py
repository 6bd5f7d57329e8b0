import dataclasses
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from types import MappingProxyType

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from ray_torchsource._core.tree import map_leaves, to_device

Pair = namedtuple("Pair", ["source", "to"])


@dataclasses.dataclass(frozen=True, slots=True)
class Example:
    image: torch.Tensor
    name: str
    area: torch.Tensor = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "area", torch.tensor(self.image.numel()))


class Graph:
    def __init__(self, edges):
        self.edges = edges

    def to(self, device):
        return Graph(self.edges.to(device))


class MovesInPlace:
    def to(self, device):
        self.device = device


class Attributes(dict):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self.get(name)


def test_a_dataclass_a_named_tuple_and_a_graph_move_and_keep_their_types():
    one = torch.ones(2)
    batch = {"example": Example(one, "cat"), "pair": Pair(one, one), "graph": Graph(one), "list": [(one, 3)]}
    moved = to_device(batch, "meta")
    assert {key: type(value) for key, value in moved.items()} == {key: type(v) for key, v in batch.items()}
    example, pair, graph, [inner] = moved.values()
    assert all(tensor.is_meta for tensor in (example.image, example.area, *pair, graph.edges, inner[0]))
    assert (example.name, type(inner), inner[1]) == ("cat", tuple, 3)
    assert batch["example"].image is one


@pytest.mark.parametrize(
    "kind", [OrderedDict, UserDict, MappingProxyType, Attributes, lambda items: defaultdict(list, items)]
)
def test_a_mapping_keeps_its_type_and_the_original_stays(kind):
    batch = kind({"x": torch.ones(2)})
    moved = to_device(batch, "meta")
    assert type(moved) is type(batch)
    assert moved["x"].is_meta and not batch["x"].is_meta


@pytest.mark.parametrize("leaf", ["text", b"bytes", None, np.ones(2), {1, 2}, range(3), Example, object()])
def test_all_else_is_left_alone(leaf):
    assert to_device([leaf], "meta")[0] is leaf


def test_a_packed_sequence_keeps_its_sizes_on_the_cpu():
    moved = to_device(pack_sequence([torch.ones(2), torch.ones(1)]), "meta")
    assert type(moved) is PackedSequence
    assert moved.data.is_meta and moved.batch_sizes.tolist() == [2, 1]


def test_an_object_that_moves_in_place_is_kept():
    thing = MovesInPlace()
    assert to_device([thing], "meta", non_blocking=True) == [thing]
    assert thing.device == torch.device("meta")


def test_map_leaves_reaches_every_leaf():
    assert map_leaves(str, {"a": [1, (2, Pair(3, None))]}) == {"a": ["1", ("2", Pair("3", "None"))]}
