"""`ray-torchsource inspect`."""

from typing import TYPE_CHECKING, Any

import click

from ray_torchsource.cli.arguments import dataset_options, load
from ray_torchsource.cli.console import Result, labelled, reporting

if TYPE_CHECKING:
    from ray_torchsource._ray.read.plan import Plan


@click.command()
@click.argument("factory", metavar="MODULE:FACTORY")
@dataset_options
@reporting
def inspect(factory: str, **options: Any) -> Result:
    """Show a dataset's kind, columns and cost, and how it will be split.

    It builds the dataset and fetches a few samples in this process, and starts no Ray.
    """
    source = load(factory, "MODULE:FACTORY")

    from ray_torchsource._datasets.kinds import is_factory
    from ray_torchsource._ray.read.planning import make_plan
    from ray_torchsource._reading.options import ReadOptions

    plan = make_plan(source if is_factory(source) else lambda: source, ReadOptions(**options))
    fields = _fields(plan)
    return Result(_text(fields), fields)


def _fields(plan: "Plan") -> dict[str, Any]:
    advice, measured = plan.lines_of_advice(), plan.schema is not None
    if not measured and plan.length != 0:
        advice.append("No sample could be fetched. Run export to see the error, if there is one.")
    return {
        "name": plan.name,
        "kind": plan.split.kind,
        "length": plan.length,
        "columns": plan.layout.descriptions() if plan.layout else {},
        "split": _split(plan),
        "max_tasks": plan.split.max_shards or plan.length,
        "seconds_per_sample": plan.seconds_per_row if measured else None,
        "cpu_seconds_per_sample": plan.cpu_seconds_per_row if measured else None,
        "bytes_per_sample": plan.bytes_per_row if measured else None,
        "advice": advice,
    }


def _split(plan: "Plan") -> str:
    if plan.split.max_shards == 1:
        return "not at all: one task reads it"
    if plan.length is not None:
        return "into ranges of indices" + ", each sliced whole" * plan.sliced
    return (
        f"into at most {plan.split.max_shards:,} shards"
        if plan.split.max_shards
        else "into any number of shards"
    )


def _text(fields: dict[str, Any]) -> str:
    length, seconds = fields["length"], fields["seconds_per_sample"]
    rows = {
        "Dataset": [f"{fields['name']} ({fields['kind']})"],
        "Length": ["unknown" if length is None else f"{length:,}"],
        "Columns": [f"{name}: {kind}" for name, kind in fields["columns"].items()],
        "Split": [fields["split"]],
    }
    if seconds is not None:
        cpu, size = fields["cpu_seconds_per_sample"], fields["bytes_per_sample"]
        rows["A sample"] = [f"{size:,.0f} bytes, {seconds * 1e3:,.3f} ms ({cpu * 1e3:,.3f} ms of CPU)"]
        if length:
            rows["In all"] = [
                f"about {length * size / 1e6:,.1f} MB, and {length * seconds:,.1f} s in one task"
            ]
    rows["Advice"] = fields["advice"]
    return labelled(rows)
