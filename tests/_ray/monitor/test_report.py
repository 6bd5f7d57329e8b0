import json
from types import SimpleNamespace

import pytest

from ray_torchsource import Monitor
from ray_torchsource._core import timing
from ray_torchsource._core.report import make_report
from ray_torchsource._core.timing import Totals
from ray_torchsource._ray.monitor.totals import Add, GetTotals, TotalsServer


def totals_of(*messages):
    server = TotalsServer()
    for message in messages:
        server.handle(message)
    return server.handle(GetTotals())


def test_a_retried_block_counts_its_rows_once_and_its_time_twice():
    block = Add(5, {"model": 1.0}, key="a")
    unnamed = Add(1, {})
    assert totals_of(block, block, unnamed, unnamed) == Totals(7, {"model": 2.0}, {"model": 1})


def test_only_workers_that_overlap_count_as_working_at_once(monkeypatch):
    clock = iter([10, 10.5, 50, 50.5, 90])
    monkeypatch.setattr(timing, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    assert totals_of(*(Add(1, {"model": 2.0}, worker=n) for n in range(5))).workers == {"model": 2}


def test_seconds_that_come_late_count_every_worker_that_spent_any(monkeypatch):
    clock = iter([10, 50, 90])
    monkeypatch.setattr(timing, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    totals = Totals()
    for worker, seconds in enumerate([2.0, 0.0, 3.0]):
        totals.add({"model": seconds}, worker)
    assert totals == Totals(0, {"model": 5.0}, {"model": 2})


def test_a_stopwatch_gives_each_second_once_with_the_parts_of_getitem(monkeypatch):
    wall, cpu = iter([0, 4]), iter([0, 1])
    clocks = SimpleNamespace(perf_counter=lambda: next(wall), process_time=lambda: next(cpu))
    monkeypatch.setattr(timing, "time", clocks)
    monkeypatch.setattr(timing, "queued_per_cpu_second", lambda: 0.5)
    reading, later = timing.Stopwatch(), timing.Stopwatch()
    with reading.phase("getitem"):
        pass
    later.add(reading.take())
    assert later.take() == {"getitem": 4, "getitem_cpu": 1, "getitem_queued": 0.5}
    assert reading.take() == later.take() == {}


@pytest.mark.parametrize(
    ("seconds", "bottleneck", "option"),
    [
        ({"getitem": 10, "getitem_cpu": 1}, "waiting", "io_threads"),
        ({"getitem": 10, "getitem_cpu": 9}, "decoding", "override_num_blocks"),
        ({"getitem": 10, "getitem_cpu": 40, "model": 11}, "model", "batch_size"),
        ({"getitem": 10, "getitem_cpu": 1, "getitem_queued": 8}, "decoding", "override_num_blocks"),
        ({"getitem": 1, "factory": 5}, "factory", "factory"),
        ({"getitem": 1, "conversion": 5}, "conversion", "select_columns"),
        ({"model": 1, "preprocessing": 5}, "preprocessing", "preprocess_batch_size"),
        ({"model": 1, "copies": 5}, "copies", "feature_columns"),
    ],
)
def test_the_verdict_names_the_phase_and_the_option(seconds, bottleneck, option):
    report = make_report(totals_of(Add(1, seconds)), Totals(), [])
    assert report.bottleneck == bottleneck
    assert option in report.advice


def test_one_busy_model_worker_outweighs_many_idle_readers():
    read = Totals(100, {"getitem": 80.0, "getitem_cpu": 60.0}, {"getitem": 8})
    report = make_report(read, Totals(98, {"model": 20.0}, {"model": 1}), [4, 9])
    assert str(report).splitlines() == [
        "100 rows read, 98 predicted, 2 skipped (4, 9)",
        "",
        "phase                    seconds  workers  per worker",
        "__getitem__, waiting       20.00        8        2.50",
        "__getitem__, decoding      60.00        8        7.50",
        "model                      20.00        1       20.00",
        "",
        f"Bottleneck: model. {report.advice}",
    ]
    plain = json.loads(json.dumps(report.to_dict()))
    assert (plain["rows"], plain["skipped"], plain["bottleneck"]) == (98, [4, 9], "model")


def test_an_unused_monitor_starts_nothing_and_says_why_it_is_empty():
    monitor = Monitor()
    report = monitor.report()
    assert (report.rows, report.bottleneck, monitor.skipped, monitor._host) == (0, None, [], None)
    assert "lazy" in str(report)


def test_time_queued_for_a_core_is_measured_since_the_last_block(tmp_path, monkeypatch):
    stats = tmp_path / "schedstat"
    monkeypatch.setattr(timing, "_SCHEDSTAT", stats)
    monkeypatch.setattr(timing, "_previous", SimpleNamespace())
    assert timing.queued_per_cpu_second() == 0
    stats.write_text("100 50 1\n")
    assert timing.queued_per_cpu_second() == 0.5
    stats.write_text("200 350 2\n")
    assert timing.queued_per_cpu_second() == 3
