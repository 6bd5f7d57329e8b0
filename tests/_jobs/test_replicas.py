"""Several batches at once give the plain loop's rows, and a model that could tell gets one at a time."""

import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ray_torchsource as rts
from ray_torchsource._core.torch_compat import onednn
from ray_torchsource._jobs.local import replicas
from ray_torchsource._jobs.local.replicas import count_replicas
from ray_torchsource._scoring.adapters.module import Forward
from ray_torchsource._scoring.reentrancy import is_reentrant

ROWS = torch.rand(96, 8, generator=torch.Generator().manual_seed(0)) - 0.5
SIZE = 4


@pytest.fixture
def callers(monkeypatch):
    """The thread of each call of the model, with torch's threads there. Any model is large enough."""
    calls = []
    call = Forward.__call__

    def noted(self, batch):
        calls.append((threading.current_thread(), torch.get_num_threads()))
        return call(self, batch)

    monkeypatch.setattr(Forward, "__call__", noted)
    monkeypatch.setattr(replicas, "_LEAST_WEIGHTS", 0)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield calls
    after = torch.get_num_threads()
    torch.set_num_threads(before)
    assert after == 2
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("rts-replica")]


def in_replicas(calls):
    return [threads for thread, threads in calls if thread is not threading.main_thread()]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())


def predicted(model, data=ROWS, **options):
    torch.manual_seed(1)
    options = {"num_workers": 0, "batch_size": SIZE} | options
    result = rts.predict(model, list(data), engine="local", **options)
    return np.stack(result.to_pandas()["predictions"])


def looped(model, postprocess=lambda output, batch: output):
    model.eval()
    torch.manual_seed(1)
    with torch.no_grad():
        return np.concatenate([postprocess(model(batch), batch) for batch in ROWS.clone().split(SIZE)])


@pytest.mark.parametrize("num_workers", [0, 2])
def test_replicas_give_the_loops_rows_and_postprocess_runs_in_order(callers, num_workers):
    seen = []

    def postprocess(output, batch):
        assert threading.current_thread() is threading.main_thread()
        seen.append(batch.clone())
        return output + batch

    found = predicted(network(), postprocess=postprocess, num_workers=num_workers)
    assert in_replicas(callers) == [1] * (len(ROWS) // SIZE - 1)
    assert torch.equal(torch.cat(seen), ROWS.relu())  # The model has written to its input, as in the loop.
    np.testing.assert_allclose(found, looped(network(), postprocess), atol=1e-6)


@pytest.mark.skipif(not onednn.is_usable(), reason="needs an x86 CPU with AVX2")
@pytest.mark.parametrize("changes", [False, True])
def test_large_weights_are_packed_once_unless_postprocess_can_change_them(callers, monkeypatch, changes):
    packed = []
    pack = onednn.packed_matrix
    monkeypatch.setattr(onednn, "outruns_mkl", lambda: True)
    monkeypatch.setattr(onednn, "packed_matrix", lambda *given: packed.append(given[0].shape) or pack(*given))

    def with_its_postprocess():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 2051), nn.Linear(2051, 2053))

        def shrinking(output, batch):
            model[1].weight.data.mul_(0.9)
            return output

        return model, shrinking if changes else lambda output, batch: output

    model, postprocess = with_its_postprocess()
    found = predicted(model, postprocess=postprocess)
    np.testing.assert_allclose(found, looped(*with_its_postprocess()), atol=1e-5)
    assert packed == ([] if changes else [(2053, 2051)])


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        self.count.add_(1)
        return x + self.count


class CountingLater(Counting):
    def forward(self, x):
        count = self.count
        if x.sum() > 2:
            count += 1
        return x + count


class Remembering(Counting):
    def forward(self, x):
        if x.sum() > 2:
            torch.add(self.count, 1, out=self.count)
        return x + self.count


class DrawingLater(nn.Module):
    def forward(self, x):
        return x + torch.rand(1) if x.sum() > 2 else x


def hooked():
    model = nn.Linear(8, 8)
    calls = iter(range(1000))
    model.register_forward_hook(lambda layer, inputs, output: output * 0 + next(calls))
    return model


@pytest.mark.parametrize("build", [Counting, CountingLater, Remembering, DrawingLater, hooked])
def test_a_model_that_could_tell_gets_one_batch_at_a_time(callers, build):
    assert not is_reentrant(build().eval())
    np.testing.assert_allclose(predicted(build()), looped(build()), atol=1e-6)
    assert not in_replicas(callers)


@pytest.mark.parametrize("way", [lambda model: model[1].bias, lambda model: model[1].bias.data])
def test_a_postprocess_that_can_change_the_model_leaves_it_one_batch_at_a_time(callers, way):
    def changing(model):
        bias = way(model)

        def postprocess(output, batch):
            bias.data.add_(1)
            return output

        return {"model": model, "postprocess": postprocess}

    np.testing.assert_allclose(predicted(**changing(network())), looped(**changing(network())), atol=1e-5)
    assert not in_replicas(callers)


def test_later_batches_see_a_hook_that_is_added_to_all_modules(callers, request):
    numbers = iter(range(1000))
    hooks = []

    def postprocess(output, batch):
        if next(numbers) == 5:
            hooks.append(nn.modules.module.register_module_forward_hook(lambda _, __, output: 0 * output))
        return output

    expected = looped(network())
    expected[6 * SIZE :] = 0
    request.addfinalizer(lambda: hooks[0].remove())
    np.testing.assert_allclose(predicted(network(), postprocess=postprocess), expected, atol=1e-6)
    assert in_replicas(callers)


def test_a_bad_row_in_a_replicas_batch_is_the_only_one_left_out(callers):
    model = nn.Embedding(50, 3)
    ids = [torch.tensor(number) for number in [*range(30), 50, *range(30, 50)]]
    np.testing.assert_array_equal(predicted(model, ids, max_errors=1), model.weight.detach())
    assert in_replicas(callers)


def test_without_memory_to_spare_there_are_no_replicas(callers, monkeypatch):
    monkeypatch.setattr(replicas, "spare_memory", lambda: 0)
    np.testing.assert_allclose(predicted(network()), looped(network()), atol=1e-6)
    assert not in_replicas(callers)


def test_a_mode_around_the_job_sees_every_batch(callers):
    with torch.device("cpu"):
        predicted(network())
    assert not in_replicas(callers)


def test_a_librarys_layer_is_refused_if_it_draws_or_holds_the_users_code():
    from torchvision.transforms import v2

    assert is_reentrant(nn.Sequential(v2.ToDtype(torch.float32), v2.Normalize([0], [1])).eval())
    drawing = v2.RandomHorizontalFlip()
    for layer in drawing, v2.Compose([drawing]), v2.Lambda(lambda x: x), nn.FractionalMaxPool2d(2, 1):
        assert not is_reentrant(layer.eval())


@pytest.mark.parametrize(
    ("threads", "expected"), [(1, 1), (2, 2), (6, 6), (12, 6), (16, 8), (22, 7), (64, 8)]
)
def test_the_replicas_of_a_long_job_use_nearly_every_core(threads, expected):
    assert count_replicas(threads=threads, batches=None, spare_bytes=100, batch_bytes=1) == expected


@given(st.integers(1, 256), st.integers(0, 100), st.integers(0, 1000), st.integers(1, 200))
def test_replicas_fit_the_threads_the_work_and_the_memory(threads, batches, spare, needed):
    count = count_replicas(threads=threads, batches=batches, spare_bytes=spare, batch_bytes=needed)
    assert 7 / 8 * threads <= count * (threads // count) <= threads
    assert count == 1 or (count < batches and count * needed < spare)


def test_a_replica_gets_smaller_batches_by_default(callers):
    rows = torch.rand(40, 2**15)
    sizes = []

    def postprocess(output, batch):
        sizes.append(len(batch))
        return output

    found = predicted(nn.AdaptiveMaxPool1d(1), rows, batch_size=None, postprocess=postprocess)
    np.testing.assert_array_equal(found[:, 0], rows.amax(1))
    assert sizes == [4, 4, 8, 8, 8, 8]
