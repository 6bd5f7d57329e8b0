"""Real jobs, each bound by one phase by a factor that no load on the machine can undo."""

import time

import numpy as np

import ray_torchsource as rts


def burn(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        sum(range(1000))


class Costly:
    def __init__(self, length, spend, seconds, bad=()):
        self.length, self.spend, self.seconds, self.bad = length, spend, seconds, bad

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError("unreadable")
        self.spend(self.seconds)
        return {"x": np.full(4, index, np.float32)}


def read(monitor, *arguments, **options):
    return rts.from_torch(
        lambda: Costly(*arguments), monitor=monitor, verify=False, override_num_blocks=1, **options
    )


def test_a_job_that_waits_is_told_to_raise_io_threads(cluster):
    monitor = rts.Monitor()
    assert len(read(monitor, 100, time.sleep, 0.03, (41, 77), max_errors=2).take_all()) == 98
    report = monitor.report()
    assert (report.rows, report.skipped, report.bottleneck) == (98, [41, 77], "waiting"), report
    assert "io_threads" in report.advice
    assert report.seconds["waiting"] > 98 * 0.03 / 2


def test_a_job_that_decodes_is_told_to_add_cpus(cluster):
    monitor = rts.Monitor()
    assert len(read(monitor, 100, burn, 0.02).take_all()) == 100
    report = monitor.report()
    assert (report.rows, report.skipped, report.bottleneck) == (100, [], "decoding"), report
    assert "Add CPUs" in report.advice


def test_every_epoch_adds_its_rows(cluster):
    monitor = rts.Monitor()
    ds = read(monitor, 10, burn, 0, (3,), max_errors=1)
    assert [len(ds.take_all()) for _ in range(2)] == [9, 9]
    assert (monitor.report().rows, monitor.skipped) == (18, [3])


def test_a_job_with_a_slow_model_is_told_to_raise_batch_size(cluster):
    import torch

    class Slow(torch.nn.Module):
        def forward(self, x):
            burn(0.1)
            return x.sum(1)

    monitor = rts.Monitor()
    checkpoint = rts.TorchCheckpoint.from_model(Slow(), preprocessor=rts.BatchMapper(lambda batch: batch))
    scores = rts.BatchPredictor.from_checkpoint(checkpoint).predict(
        read(monitor, 100, burn, 0), batch_size=4, max_scoring_workers=1, monitor=monitor
    )
    assert sorted(row["predictions"] for row in scores.take_all()) == list(range(0, 400, 4))
    report = monitor.report()
    assert (report.rows_read, report.rows_predicted, report.bottleneck) == (100, 100, "model"), report
    assert "batch_size" in report.advice
    assert all(report.seconds[phase] > 0 for phase in ("conversion", "preprocessing", "copies"))
