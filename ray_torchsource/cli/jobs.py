"""`ray-torchsource export` and `ray-torchsource predict`."""

from typing import Any

import click

from ray_torchsource._jobs.export import run
from ray_torchsource.cli.arguments import POSITIVE, columns_option, load, read_options
from ray_torchsource.cli.console import Result, reporting

_AMOUNT = click.FloatRange(min=0)
_SCORING = (
    "feature_columns",
    "keep_columns",
    "batch_size",
    "preprocess_batch_size",
    "min_scoring_workers",
    "max_scoring_workers",
    "num_cpus_per_worker",
    "num_gpus_per_worker",
    "separate_gpu_stage",
)


def _size(_context: click.Context, _parameter: click.Parameter, value: str | None) -> int | str | None:
    if value is None or value == "block":
        return value
    if not value.isdecimal() or int(value) < 1:
        raise click.BadParameter(f"{value!r} must be a whole number of 1 or more, or the word block.")
    return int(value)


@click.command()
@click.argument("factory", metavar="MODULE:FACTORY")
@click.argument("out")
@read_options
@reporting
def export(factory: str, out: str, **read: Any) -> Result:
    """Write a dataset as Parquet files.

    OUT is a folder, or a URI such as s3://bucket/photos, that does not exist yet.
    """
    return Result(*run(load(factory, "MODULE:FACTORY"), read, out))


@click.command()
@click.argument("checkpoint")
@click.argument("factory", metavar="MODULE:FACTORY")
@click.argument("out")
@columns_option("--feature-columns", "The model's inputs. By default, all columns.")
@columns_option("--keep-columns", "Columns to write beside the predictions.")
@click.option("--batch-size", type=POSITIVE, help="Rows in one call of the model.")
@click.option("--preprocess-batch-size", callback=_size, metavar="N|block", help="Rows preprocessed at once.")
@click.option("--min-scoring-workers", type=POSITIVE, help="Score on at least this many actors.")
@click.option("--max-scoring-workers", type=POSITIVE, help="The most scoring workers.")
@click.option("--num-cpus-per-worker", type=_AMOUNT, help="CPUs for each scoring worker.")
@click.option("--num-gpus-per-worker", type=_AMOUNT, help="GPUs for each scoring worker.")
@click.option(
    "--separate-gpu-stage/--no-separate-gpu-stage", default=True, help="With GPUs, preprocess in CPU tasks."
)
@click.option("--trust", is_flag=True, help="Let the checkpoint's pickles load, which runs their code.")
@click.option("--model", metavar="MODULE:NAME", help="Builds the model, for a checkpoint of weights alone.")
@click.option("--collate-fn", metavar="MODULE:NAME", help="Turns a batch into the model's input.")
@click.option(
    "--autocast", type=click.Choice(["float16", "bfloat16"]), help="Run the model in this precision."
)
@click.option(
    "--dtype",
    type=click.Choice(["float16", "bfloat16", "float32", "float64", "int32", "int64"]),
    help="Cast the features to this.",
)
@read_options
@reporting
def predict(
    checkpoint: str,
    factory: str,
    out: str,
    trust: bool,
    model: str | None,
    collate_fn: str | None,
    autocast: str | None,
    dtype: str | None,
    **options: Any,
) -> Result:
    """Score a dataset, and write the predictions as Parquet files.

    CHECKPOINT is a folder or a URI that TorchCheckpoint.to_uri or Ray Train wrote. OUT is a folder or a
    URI that does not exist yet.
    """
    scoring = {name: options.pop(name) for name in _SCORING}
    source = load(factory, "MODULE:FACTORY")
    given: dict[str, Any] = {
        "model": model and load(model, "--model"),
        "collate_fn": collate_fn and load(collate_fn, "--collate-fn"),
    }

    import torch

    from ray_torchsource._ray.checkpoint.torch_checkpoint import TorchCheckpoint
    from ray_torchsource._ray.predict.batch_predictor import BatchPredictor

    given["autocast"] = autocast and getattr(torch, autocast)
    if dtype:
        scoring["dtype"] = getattr(torch, dtype)
    try:
        opened = TorchCheckpoint.from_uri(checkpoint, trust=trust)
        opened._check_trust()
    except (OSError, ValueError) as error:
        raise click.BadParameter(str(error), param_hint="CHECKPOINT") from error
    predictor = BatchPredictor.from_checkpoint(opened, **{k: v for k, v in given.items() if v is not None})
    return Result(
        *run(source, options, out, lambda ds, monitor: predictor.predict(ds, **scoring, monitor=monitor))
    )
