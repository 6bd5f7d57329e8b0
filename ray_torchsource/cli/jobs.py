"""`ray-torchsource export` and `ray-torchsource predict`."""

import contextlib
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from ray_torchsource._jobs import ENGINE_NAMES
from ray_torchsource.cli.arguments import POSITIVE, columns_option, load, options, read_options
from ray_torchsource.cli.console import Result, reporting
from ray_torchsource.cli.data import data_options, open_data

if TYPE_CHECKING:
    from ray_torchsource._jobs.settings import Job

_AMOUNT = click.FloatRange(min=0)
_POOL = (
    "min_scoring_workers",
    "max_scoring_workers",
    "num_cpus_per_worker",
    "num_gpus_per_worker",
    "separate_gpu_stage",
)
_FLAGS_IN_MESSAGES = {
    "overwrite=True": "--overwrite",
    "verify=False": "--no-verify",
    " version=": " --version ",
    " stamp=": " --stamp",
    " key=": " --key",
    'engine="ranks"': "--engine ranks",
}
job_options = options(
    click.option(
        "--key", metavar="COLUMN|MODULE:NAME", help="What names a row. By default, a path or the index."
    ),
    click.option(
        "--stamp",
        metavar="COLUMN|MODULE:NAME",
        help="What changes with a sample. By default, a digest of it.",
    ),
    click.option("--prune", is_flag=True, help="Remove the rows whose key is no longer in the data."),
    click.option("--expand", metavar="MODULE:NAME", help="Yields a sample's chunks. Each gets a row."),
    click.option("--engine", type=click.Choice(ENGINE_NAMES), default="auto", help="Where it runs."),
    click.option("--num-workers", type=click.IntRange(min=0), help="Processes that fetch samples."),
    click.option("--overwrite", is_flag=True, help="Replace the rows that an earlier job left in OUT."),
    data_options,
    read_options,
)


def _size(_context: click.Context, _parameter: click.Parameter, value: str | None) -> int | str | None:
    if value is None or value == "block":
        return value
    if not value.isdecimal() or int(value) < 1:
        raise click.BadParameter(f"{value!r} must be a whole number of 1 or more, or the word block.")
    return int(value)


@click.command()
@click.argument("data")
@click.argument("out")
@job_options
@reporting
def export(data: str, out: str, engine: str, overwrite: bool, **flags: Any) -> Result:
    """Write a dataset as Parquet files.

    DATA is MODULE:FACTORY, or the path or pattern of a table, images, audio, video, tar shards or files.

    OUT is a folder, or a URI such as s3://bucket/photos. Run it again to add what is missing.
    """
    return _run(_job("export", data, flags), out, engine, overwrite)


@click.command()
@click.argument("checkpoint", metavar="MODEL")
@click.argument("data")
@click.argument("out")
@columns_option(
    "--feature-columns", "The model's inputs. By default, the first field or those that it names."
)
@columns_option("--keep-columns", "Columns to write beside the predictions.")
@click.option("--batch-size", type=POSITIVE, help="Rows in one call of the model.")
@click.option("--preprocess-batch-size", callback=_size, metavar="N|block", help="Rows preprocessed at once.")
@click.option("--min-scoring-workers", type=POSITIVE, help="Score on at least this many actors.")
@click.option("--max-scoring-workers", type=POSITIVE, help="The most scoring workers.")
@click.option("--num-cpus-per-worker", type=_AMOUNT, help="CPUs for each scoring worker.")
@click.option("--num-gpus-per-worker", type=_AMOUNT, help="GPUs for each scoring worker.")
@click.option(
    "--separate-gpu-stage/--no-separate-gpu-stage", default=None, help="With GPUs, preprocess in CPU tasks."
)
@click.option("--version", metavar="NAME", help="Your name for the model. Only the same one adds to OUT.")
@click.option("--trust", is_flag=True, help="Let the checkpoint's pickles load, which runs their code.")
@click.option("--model", metavar="MODULE:NAME", help="Builds the model, for weights alone.")
@click.option("--collate-fn", metavar="MODULE:NAME", help="Turns a list of samples into a batch.")
@click.option(
    "--call", metavar="MODULE:NAME", help="Turns (model, batch) into the output, in place of forward."
)
@click.option("--postprocess", metavar="MODULE:NAME", help="Turns (output, batch) into what is stored.")
@click.option(
    "--autocast", type=click.Choice(["float16", "bfloat16"]), help="Run the model in this precision."
)
@click.option("--precision", type=click.Choice(["int8"]), help="Score on CPUs with integers of 8 bits.")
@click.option(
    "--dtype",
    type=click.Choice(["float16", "bfloat16", "float32", "float64", "int32", "int64"]),
    help="Cast the features to this.",
)
@job_options
@reporting
def predict(checkpoint: str, data: str, out: str, engine: str, overwrite: bool, **flags: Any) -> Result:
    """Score a dataset, and write the predictions as Parquet files.

    MODEL is MODULE:NAME of a model or of a function that builds one, a checkpoint's folder or URI,
    or with --model a .pt or .safetensors file.

    DATA is MODULE:FACTORY, or the path or pattern of a table, images, audio, video, tar shards or files.

    OUT is a folder or a URI. Run it again to add what is missing.
    """
    build, collate, call, postprocess = (
        (name := flags.pop(flag)) and load(name, f"--{flag.replace('_', '-')}")
        for flag in ("model", "collate_fn", "call", "postprocess")
    )

    import torch

    from ray_torchsource._jobs.calls import prediction
    from ray_torchsource._jobs.settings import Batching
    from ray_torchsource._scoring.adapters.base import Calling
    from ray_torchsource.cli.models import open_model

    model = open_model(checkpoint, build, trust=flags.pop("trust"))
    autocast, dtype = ((name := flags.pop(flag)) and getattr(torch, name) for flag in ("autocast", "dtype"))
    precision = flags.pop("precision")
    inputs, keep = flags.pop("feature_columns"), flags.pop("keep_columns")
    size, preprocess_size = flags.pop("batch_size"), flags.pop("preprocess_batch_size")
    pool = {name: value for name in _POOL if (value := flags.pop(name)) is not None}
    job = replace(_job("predict", data, flags), pool=pool)
    calling = Calling(inputs if inputs is None else tuple(inputs), postprocess, autocast, "auto", dtype, call)
    calling = replace(calling, precision=precision)
    batching = Batching(keep=keep, collate_fn=collate, batch_size=size)
    return _run(prediction(job, model, calling, batching, preprocess_size, build), out, engine, overwrite)


def _job(call: str, data: str, flags: dict[str, Any]) -> "Job":
    source = open_data(data, flags)
    own = {
        name: flags.pop(name, None) for name in ("key", "stamp", "version", "prune", "num_workers", "limit")
    }
    for name in "key", "stamp":
        if own[name] and ":" in own[name]:
            own[name] = load(own[name], f"--{name}")
    if expand := flags.pop("expand"):
        own["expand"] = load(expand, "--expand")
    if own["prune"] and own["limit"]:
        raise click.UsageError("--prune would remove every row past --limit. Leave one of them out.")

    from ray_torchsource._jobs.calls import new_job

    tasks = flags.pop("override_num_blocks")
    return replace(new_job(call, source, flags, **own), read_tasks=tasks)


def _in_flags(message: str) -> str:
    """A message that names Python arguments, with the command's flags in their place."""
    for argument, flag in _FLAGS_IN_MESSAGES.items():
        message = message.replace(argument, flag)
    return message


def _run(job: "Job", out: str, engine: str, overwrite: bool) -> Result:
    from ray_torchsource._jobs.calls import engine_for
    from ray_torchsource._jobs.local.engine import LocalEngine
    from ray_torchsource._jobs.ranks.engine import RankEngine
    from ray_torchsource._jobs.run import run
    from ray_torchsource._store.lock import FolderError

    start = engine_for(job, engine)
    try:
        with contextlib.ExitStack() as stack:
            if start not in (LocalEngine, RankEngine):
                from ray_torchsource._ray.session import ray_for_a_command

                stack.enter_context(ray_for_a_command())
            result = run(job, out, start, overwrite=overwrite, quiet=True)
    except FolderError as error:
        raise click.BadParameter(_in_flags(str(error)), param_hint="OUT") from error
    report, kept = result.report(), result.rows - result.new_rows
    text = (
        f"Wrote {result.new_rows:,} rows to {result.out} in {result.seconds:,.1f} s, kept {kept:,}, and "
        f"{len(result.failed):,} failed. It has {result.files:,} file(s)."
    )
    if result.pruned_rows:
        text += f" {result.pruned_rows:,} rows were pruned."
    if not result.complete and start is not RankEngine:  # A rank's notes say why.
        text += " It ended at --limit, so the folder is not complete."
    text = "\n".join([text, *map(_in_flags, result.notes)])
    fields = {
        name: getattr(result, name)
        for name in ("out", "rows", "new_rows", "gone_rows", "pruned_rows", "files", "seconds", "complete")
    }
    failed = [{"key": key, "reason": reason} for key, reason in result.failed.items()]
    return Result(
        text + f"\n\n{report}" * bool(result.new_rows),
        {**fields, "failed": failed, "report": report.to_dict()},
    )
