"""The `ray-torchsource` command. Its modules import torch and Ray only when a command runs."""

import click

from ray_torchsource.cli.console import Commands
from ray_torchsource.cli.inspect import inspect
from ray_torchsource.cli.jobs import export, predict
from ray_torchsource.cli.status import status
from ray_torchsource.cli.tokenize import tokenize

__all__ = ["main"]


@click.group(
    cls=Commands,
    commands=[inspect, export, predict, status, tokenize],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
    epilog="Exit codes: 0 done, 1 the job failed, 2 a wrong argument, 130 interrupted.",
)
@click.version_option(package_name="ray-torchsource")
@click.option("--traceback", "show_traceback", is_flag=True, help="Show an error's traceback too.")
def main(show_traceback: bool) -> None:
    """Inspect, export and score any PyTorch dataset, and tokenize text for training."""
