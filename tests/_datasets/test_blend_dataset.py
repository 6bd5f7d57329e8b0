import json
from collections import Counter
from itertools import islice

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import ray_torchsource as rts
from tests._loader.data import flat, on_ranks

SOURCES = {
    name: [f"{name}{n}" for n in range(length)] for name, length in [("a", 1500), ("b", 900), ("c", 40)]
}


def loader_of(blend, size=7, **arguments):
    return rts.setup_dataloader(DataLoader(blend, batch_size=size, collate_fn=list, **arguments), seed=0)


def blend_of(weights, **options):
    """`weights` by name, or just the names."""
    return rts.Blend(
        {name: SOURCES[name] for name in weights}, weights if isinstance(weights, dict) else None, **options
    )


def test_the_shares_follow_the_weights_and_each_sample_names_its_source():
    blend = blend_of({"a": 3, "c": 1}, num_samples=160)
    samples = [blend[index] for index in range(160)]
    assert Counter(sample[0] for sample in samples) == {"a": 120, "c": 40} and len(set(samples)) == 160
    assert samples == ["{}{}".format(*blend.source_of(index)) for index in range(160)]
    assert sorted(rts.Blend([range(5), range(5, 9)])) == list(range(9))


def test_a_billion_samples_need_no_index():
    blend = rts.Blend([range(10**9), range(-(10**8), 0)], [9, 1], num_samples=10**9)
    assert blend[0] != blend[-1] and blend.source_of(10**9 - 1)[0] in (0, 1)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ((range(3),), "a list or a mapping"),
        (([iter("a")],), "must be map-style"),
        (([[]],), "not empty"),
        (([range(3)], [1, 2]), "2 weights for 1 sources"),
        (({"a": range(3)}, {"b": 1}), r"weights names \['b'\]"),
        (([range(3)], [-1]), "weight of source 0 is -1"),
    ],
)
def test_a_mistake_is_named(given, words):
    with pytest.raises((TypeError, ValueError), match=words):
        rts.Blend(*given)


weighted = st.dictionaries(st.sampled_from("abc"), st.integers(1, 9), min_size=1).map(
    lambda w: {"a": 1, "b": 0, "c": 0} | w
)


@settings(max_examples=12, phases=[Phase.generate])
@given(
    st.lists(
        st.tuples(weighted | st.just("abc"), st.integers(1100, 3000), st.integers(0, 30)),
        min_size=2,
        max_size=4,
    )
)
def test_through_any_changes_no_sample_comes_again_before_its_source_is_used_up(runs):
    seen, state = [], None
    for weights, length, steps in sorted(runs, key=lambda run: run[1]):
        loader = loader_of(blend_of(weights, num_samples=length), size=50)
        if state:
            loader.load_state_dict(state)
        seen += flat(islice(loader, min(steps, 20) + 2))
        state = json.loads(json.dumps(loader.state_dict()))
    for name, samples in SOURCES.items():
        counts, had = Counter(s for s in seen if s[0] == name), sum(s[0] == name for s in seen)
        # A window may have reached into the source's next pass, and so the counts differ by a little.
        assert max(counts.values(), default=0) <= 1 or had + 1024 > len(samples)
    loader.load_state_dict(state)
    rest = Counter([*seen, *flat(loader), *flat(loader)])
    assert all(
        max(rest[s] for s in samples) - min(rest[s] for s in samples) <= 1
        for samples in (SOURCES["a"], SOURCES["b"])
    )


def test_an_added_source_without_weights_ends_the_epoch_with_each_sample_once():
    loader = loader_of(blend_of("ab"))
    seen, state = flat(islice(loader, 100)), loader.state_dict()

    def rest():
        (resumed := loader_of(blend_of("cab"), size=5)).load_state_dict(state)
        return flat(resumed), flat(resumed)

    (first, second), (third, fourth) = on_ranks(2, rest)
    assert sorted(seen + first + third) == sorted(second + fourth) == sorted(flat(SOURCES.values()))


def test_a_changed_blend_takes_its_new_weights_and_resumes_exactly_in_turn():
    loader = loader_of(blend_of({"a": 1, "b": 1}, num_samples=900))
    seen, state = flat(islice(loader, 20)), loader.state_dict()
    changed = [loader_of(blend_of({"a": 0, "b": 1}, num_samples=900), num_workers=n) for n in (0, 2)]
    changed[0].load_state_dict(state)
    seen += flat(islice(batches := iter(changed[0]), 10))
    changed[1].load_state_dict(changed[0].state_dict())
    assert list(changed[1]) == (rest := list(batches))
    assert {sample[0] for sample in flat(rest)} == {"b"} and len({*seen, *flat(rest)}) == 900


@pytest.mark.parametrize(
    ("other", "arguments", "words"),
    [
        (lambda: blend_of("ab", seed=1), {}, "seed"),
        (lambda: blend_of("ac"), {}, "Keep the old source"),
        (lambda: rts.Blend({"a": SOURCES["a"], "b": SOURCES["c"]}), {}, "had 900 samples, and has 40"),
        (lambda: rts.Blend({"a": SOURCES["a"][::-1], "b": SOURCES["b"]}), {}, "the data's sample differs"),
        (lambda: blend_of("abc"), {"shuffle": True}, "without shuffle"),
    ],
)
def test_a_change_that_could_repeat_samples_is_refused(other, arguments, words):
    loader = loader_of(blend_of("ab"), **arguments)
    list(islice(loader, 3))
    with pytest.raises(ValueError, match=words):
        loader_of(other(), **arguments).load_state_dict(loader.state_dict())
