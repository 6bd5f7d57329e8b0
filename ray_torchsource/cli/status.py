"""`ray-torchsource status`."""

import dataclasses
import time
from datetime import timedelta
from itertools import islice
from typing import TYPE_CHECKING, Any

import click

from ray_torchsource.cli.console import Result, as_text, labelled, reporting

if TYPE_CHECKING:
    from ray_torchsource._store.progress import Progress
    from ray_torchsource._store.status import RanksStatus, Status

_SHOWN_FAILURES = 20
_SHOWN_RANKS = 20
_STATES = {
    "running": "running",
    "complete": "complete",
    "limited": "ended at its limit. The same call without one does the rest.",
    "killed": "killed. The same call goes on from here.",
    "stopped": "stopped by an error or by Ctrl-C. The same call goes on from here.",
    "waiting": "waiting for more ranks. The same call goes on from here, with any engine.",
}


@click.command()
@click.argument("out")
@reporting
def status(out: str) -> Result:
    """Show a running or ended job's rows, rate and failed keys.

    OUT is the job's folder or URI. It is only read, so the job is not disturbed.
    """
    from ray_torchsource._core.storage import redact
    from ray_torchsource._store.status import Status

    try:
        found = Status.of(out)
    except (FileNotFoundError, ValueError) as error:
        raise click.BadParameter(str(error), param_hint="OUT") from error
    return Result(_text(redact(out), found), _fields(redact(out), found))


def _fields(out: str, found: "Status") -> dict[str, Any]:
    progress = None
    if found.progress is not None:
        progress = dataclasses.asdict(found.progress)
        progress["samples_per_second"] = found.progress.samples_per_second
    return {
        "out": out,
        "call": found.call,
        "state": found.state,
        "complete": found.complete,
        "rows": found.rows,
        "files": found.files,
        "progress": progress,
        "ranks": None if found.ranks is None else dataclasses.asdict(found.ranks),
        "failed": [{"key": key, "reason": reason} for key, reason in found.failed.items()],
    }


def _text(out: str, found: "Status") -> str:
    rows = {
        "Folder": [as_text(out)],
        "Job": [", ".join(filter(None, [found.call, _STATES[found.state]]))],
        "Rows": [f"{found.rows:,} in {found.files:,} file(s)"],
    }
    if (ranks := found.ranks) is not None:
        rows["Ranks"] = [_ranks(ranks)]
    if (progress := found.progress) is not None:
        is_under_way = found.state == "running" and not found.complete
        rows["Progress" if is_under_way else "Last run"] = [_done(progress)]
        rows["Rate"] = [_rate(progress, is_under_way)]
    shown = islice(found.failed.items(), _SHOWN_FAILURES)
    rows["Failed"] = [f"{len(found.failed):,}", *(f"{key!r}: {as_text(reason)}" for key, reason in shown)]
    if len(found.failed) > _SHOWN_FAILURES:
        rows["Failed"].append(f"and {len(found.failed) - _SHOWN_FAILURES:,} more, which --json lists")
    return labelled(rows)


def _ranks(ranks: "RanksStatus") -> str:
    text = f"{len(ranks.done):,} of {ranks.count:,} done"
    left = sorted(set(range(ranks.count)) - set(ranks.done))
    if left:
        text += ", and not yet " + ", ".join(map(str, left[:_SHOWN_RANKS]))
    if len(left) > _SHOWN_RANKS:
        text += f" and {len(left) - _SHOWN_RANKS:,} more"
    return text


def _done(progress: "Progress") -> str:
    of_total = "" if progress.total is None else f" of {progress.total:,}"
    age = _duration(max(0.0, time.time() - progress.noted_at))
    return f"{progress.samples:,}{of_total} samples in {_duration(progress.seconds)}, as of {age} ago"


def _rate(progress: "Progress", is_under_way: bool) -> str:
    rate = progress.samples_per_second
    text = f"{rate:,.1f} samples/s" if rate >= 1 else f"{1 / rate:,.1f} s for each sample"
    if is_under_way and progress.total is not None and progress.samples < progress.total:
        text += f", which left about {_duration((progress.total - progress.samples) / rate)} to go"
    return text


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))
