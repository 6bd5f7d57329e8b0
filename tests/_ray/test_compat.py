import os
import time
import traceback
from unittest.mock import Mock

import pytest
import ray
from ray._private import auto_init_hook
from ray.data._internal.execution import streaming_executor_state
from ray.data._internal.execution.execution_callback import ExecutionCallback
from ray.data._internal.execution.operators.actor_pool_map_operator import ActorPoolMapOperator
from ray.data._internal.execution.operators.map_transformer import MapTransformer
from ray.data._internal.util import _autodetect_parallelism

import ray_torchsource as rts
from ray_torchsource._ray import compat


def test_iterating_counts_as_a_pass_and_materializing_does_not(cluster):
    data = ray.data.range(1)
    data.materialize()
    assert compat.passes_done(data.context) == 0
    data.take_all()
    assert compat.passes_done(data.context) == 1


@pytest.mark.parametrize("tasks", [4, 37, 200, 201, 1000])
def test_the_size_estimate_gives_the_task_count(cluster, tasks):
    context, size = ray.data.DataContext.get_current(), compat.size_for_task_count(tasks)
    chosen = _autodetect_parallelism(-1, context.target_max_block_size, context, mem_size=size, avail_cpus=2)
    assert chosen[0] == tasks


def test_a_pass_knows_its_resources_before_its_first_task(cluster, monkeypatch):
    seen = []

    class Watch(ExecutionCallback):
        def before_execution_starts(self, executor):
            seen.append(executor._resource_manager.get_global_limits().cpu)

    monkeypatch.setattr(compat.pace, "_LIMITS_WAIT_SECONDS", 120)
    data = compat.map_tables(ray.data.range(1), lambda table: table, batch_size=None)
    data.take_all()  # This adds our callbacks, so that they come before the test's.
    data.context.custom_execution_callback_classes.append(Watch)
    data.take_all()
    assert seen[0] > 0


def test_known_count_answers_only_from_the_plan(cluster):
    from ray_torchsource._ray.compat import known_count

    numbers = cluster.data.range(7)
    assert (known_count(numbers), known_count(numbers.filter(lambda row: 1 / 0))) == (7, None)


def test_an_embedded_ray_counts_as_started_here(cluster):
    assert compat.started_by_this_process()


def test_upstream_needs_count_only_stages_that_do_not_fuse(cluster):
    class Same:
        def __call__(self, batch):
            return batch

    def on_actors(data, size=1, **options):
        return data.map_batches(Same, compute=ray.data.ActorPoolStrategy(size=size), **options)

    read, nothing = ray.data.range(8, override_num_blocks=4), {"CPU": 0, "GPU": 0}
    assert compat.upstream_needs(on_actors(read)) == (nothing, nothing)
    assert compat.upstream_needs(on_actors(read, batch_size=2)) == (nothing, {"CPU": 1, "GPU": 0})
    held = on_actors(read, size=2, batch_size=2, num_cpus=0.5, num_gpus=1)
    assert compat.upstream_needs(on_actors(held)) == ({"CPU": 1, "GPU": 2}, {"CPU": 1, "GPU": 0})


def test_a_dataset_with_its_own_context_leaves_its_parent_alone(cluster):
    from ray_torchsource._ray.compat import with_own_context

    parent = cluster.data.range(3)
    child = with_own_context(parent)
    child.context.execution_options = cluster.data.ExecutionOptions(preserve_order=True)
    assert not parent.context.execution_options.preserve_order
    assert child.count() == 3


def test_only_datasets_with_a_stage_of_ours_get_our_callbacks(cluster):
    def is_watched(batch):
        callbacks = ray.data.DataContext.get_current().custom_execution_callback_classes
        return {"watched": [compat.executor._RaiseLostErrors in callbacks]}

    def answers(data):
        return {row["watched"] for row in data.iter_rows()}

    def ours():
        return ray.data.read_datasource(rts.TorchDatasource(lambda: [1, 2], column_names=("id",)))

    assert answers(ours().map_batches(is_watched)) == {True}
    assert answers(ray.data.range(2).union(ours()).map_batches(is_watched)) == {True}
    (planned_elsewhere,) = ours().map_batches(is_watched).streaming_split(1)
    assert answers(planned_elsewhere) == {True}
    assert answers(ray.data.range(2).map_batches(is_watched)) == {False}
    assert ray.data.DataContext.get_current().custom_execution_callback_classes == []


def test_a_dataset_without_a_stage_of_ours_runs_none_of_our_code(cluster):
    def our_frames(batch):
        frames = [frame.filename for frame in traceback.extract_stack()]
        return {"ours": [sum("/ray_torchsource/" in name for name in frames)]}

    ours = rts.from_torch(range(8)).map_batches(our_frames)
    assert all(row["ours"] for row in ours.iter_rows())
    assert not any(row["ours"] for row in ray.data.range(8).map_batches(our_frames).iter_rows())
    for kind in MapTransformer, ActorPoolMapOperator:
        homes = {getattr(value, "__module__", None) for value in vars(kind).values()}
        assert compat.executor.__name__ not in homes
    assert auto_init_hook.auto_init_ray.__module__ == auto_init_hook.__name__


def test_an_error_in_a_retry_is_raised_though_ray_drops_it(cluster, tmp_path):
    def stage(batch):
        if (tmp_path / "died").exists():
            raise KeyError("only in the retry")
        yield batch
        # A death between a block and its metadata gives another error, so it waits until Ray has both.
        while not (tmp_path / "taken").exists():
            time.sleep(0.01)
        (tmp_path / "died").touch()
        os._exit(1)

    data = compat.map_tables(ray.data.range(1, override_num_blocks=1), stage, batch_size=None)
    compat.deliver_at_once(data.context)
    with pytest.raises(KeyError, match="only in the retry"):
        for _ in data.iter_internal_ref_bundles():
            (tmp_path / "taken").touch()


def test_an_error_that_ray_finds_missing_is_named(cluster):
    def failing():
        raise KeyError("only in the retry")
        yield

    with pytest.raises(KeyError):
        list(compat.executor._errors_kept(failing(), "abc"))
    watch, error = compat.executor._RaiseLostErrors(), AssertionError("Above ray.get should raise.")
    watch._running = {"abc": None}
    watch.after_execution_fails(None, error)
    assert "KeyError: 'only in the retry'" in str(error)


def test_the_executor_waits_briefly_after_a_task_has_ended_and_as_usual_after_the_pass(cluster, monkeypatch):
    waits, wait = [], ray.wait

    def noted(refs, **options):
        if refs and isinstance(refs[0], ray.ObjectRefGenerator):
            waits.append(options["timeout"])
        return wait(refs, **options)

    monkeypatch.setattr(ray, "wait", noted)
    data = ray.data.range(8, override_num_blocks=8).map(lambda row: time.sleep(0.05) or row)
    data = compat.map_tables(data, lambda table: table, batch_size=None)
    assert len(data.take_all()) == 8
    assert min(waits) == 0.003 and 0.003 < max(waits) <= 0.1
    assert streaming_executor_state.WAIT_FOR_TASK_COMPLETION_TIMEOUT_S == 0.1


@pytest.mark.parametrize(
    ("tasks", "blocks", "step"), [(2, 4, 0.1), (2, 99, 0.05), (2, 10**6, 0.003), (100, 10**6, 0.1)]
)
def test_the_executors_steps_follow_the_pace_of_a_few_tasks_blocks(monkeypatch, tasks, blocks, step):
    operator = Mock(get_active_tasks=lambda: [object()] * tasks)
    operator._metrics.num_task_outputs_generated = blocks
    clock = Mock(monotonic=Mock(side_effect=[0, 10]))
    steps = []
    monkeypatch.setattr(compat.pace, "time", clock)
    monkeypatch.setattr(compat.pace, "is_gpu_stage", lambda operator: False)
    monkeypatch.setattr(compat.pace, "_set_step", steps.append)
    compat.pace.ShortenSteps().on_execution_step(Mock(_topology=[operator]))
    assert steps == [pytest.approx(step)]


def test_ray_datas_actors_can_be_started_ahead_of_a_pass(cluster):
    compat.start_ray_datas_actors()
    names = {actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)}
    assert {"AutoscalingCoordinator", "datasets_stats_actor"} <= names
    assert ray.get(compat.warm_ray_datas_actors(), timeout=60) is None
