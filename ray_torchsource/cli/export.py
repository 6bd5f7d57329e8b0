"""`ray-torchsource export`."""

from typing import Any

import click

from ray_torchsource.cli import job
from ray_torchsource.cli.arguments import load, read_options
from ray_torchsource.cli.console import Result, reporting


@click.command()
@click.argument("factory", metavar="MODULE:FACTORY")
@click.argument("out")
@read_options
@reporting
def export(factory: str, out: str, **read: Any) -> Result:
    """Write a dataset as Parquet files.

    OUT is a folder, or a URI such as s3://bucket/photos, that does not exist yet.
    """
    return job.run(load(factory, "MODULE:FACTORY"), read, out)
