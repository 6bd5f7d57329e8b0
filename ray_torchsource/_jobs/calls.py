"""`predict`, `export` and `write_parquet`: their arguments, and the choice of an engine."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, default_collate

from ray_torchsource._core.checks import column_list, is_instance, one_of, whole_number
from ray_torchsource._core.device import resolve_device
from ray_torchsource._core.storage import StrPath
from ray_torchsource._datasets.kinds import check_dataset, is_factory, is_map_style
from ray_torchsource._jobs import ENGINE_NAMES
from ray_torchsource._jobs.choosing import automatic_engine, needs_ray, started_on_ray
from ray_torchsource._jobs.engine import Engine
from ray_torchsource._jobs.local.engine import LocalEngine
from ray_torchsource._jobs.ranks.engine import RankEngine
from ray_torchsource._jobs.result import Result
from ray_torchsource._jobs.run import run
from ray_torchsource._jobs.settings import Batching, Expand, FieldOrFunction, Job
from ray_torchsource._jobs.tables import table_as_dataset
from ray_torchsource._reading.options import ReadOptions, takes_read_options
from ray_torchsource._scoring.adapters import check_model
from ray_torchsource._scoring.adapters.base import Calling
from ray_torchsource._scoring.quantizing import check_precision
from ray_torchsource._scoring.running import check_autocast
from ray_torchsource._scoring.signatures import accepts, name_of, wants_samples
from ray_torchsource._store.folder import Folder

logger = logging.getLogger(__name__)


@takes_read_options
def predict(
    model: Any,
    data: Any,
    out: StrPath | None = None,
    *,
    inputs: str | Sequence[str] | None = None,
    keep: str | Sequence[str] | None = None,
    key: FieldOrFunction = None,
    stamp: FieldOrFunction = None,
    version: str | None = None,
    prune: bool = False,
    expand: Expand | None = None,
    limit: int | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    call: Callable[..., Any] | None = None,
    postprocess: Callable[..., Any] | None = None,
    batch_size: int | None = None,
    preprocess_batch_size: int | str | None = None,
    autocast: bool | torch.dtype | None = None,
    precision: str | None = None,
    device: str | torch.device | None = "auto",
    num_gpus_per_worker: float | None = None,
    num_workers: int | None = None,
    overwrite: bool = False,
    engine: str = "auto",
    **read_options: Any,
) -> Result:
    """Scores a dataset into a folder of Parquet files. A second call scores only what is new or changed.

    Args:
        model: A module, a `TorchCheckpoint`, a `SentenceTransformer` or `CrossEncoder`, a transformers
            pipeline, an exported program, an ONNX Runtime session, a function of one batch, or with `call`
            any object. Or a function without arguments that builds one of those. It is left as it was.
        data: A dataset, a function that returns one, a `DataLoader`, or a Ray dataset. Or a table: a
            frame, a `Result`, or the path or pattern of CSV, TSV, JSON Lines or Parquet files.
        out: A folder, or a URI such as s3://bucket/scores. Without it, the rows stay in memory.
        inputs: The fields of a batch that the model gets. By default the first of a tuple, and of a
            mapping those that `forward` names, or else its only tensor of more than one dimension.
        keep: The sample's fields to store beside the outputs. By default, numbers and short text.
        key: The field that names a sample, or a function of (dataset, index). By default a file's path
            under its dataset's root, or else the index.
        stamp: A field that changes whenever its sample does, or a function of (dataset, index) that gives
            such a value. By default a listed file's size and time, or else a digest of the sample, which
            takes a read of the data to compare.
        version: Your name for the model and all that goes with it, such as "v3". The same version adds to a
            folder, and another is refused. By default the job compares their weights, code and settings.
        prune: Remove the rows whose key is no longer in the data.
        expand: From a sample to any number of samples, such as a document's chunks. Each gets a row, with
            the sample's key and its own number in the column `chunk`.
        limit: Do only the first so many samples. A later call without it does the rest.
        collate_fn: From a list of samples to a batch, as for a `DataLoader`.
        call: From (model, batch) to the output, in place of the model's `forward`.
        postprocess: From (output, batch) to what is stored. It runs on the model's device. With a
            parameter named `samples`, this and `call` also get the batch's samples, in its order.
        batch_size: The most rows in one call of the model. By default it follows from a sample's size.
        preprocess_batch_size: The most rows in one call of a checkpoint's preprocessor.
        autocast: True for the device's usual half precision, or a dtype.
        precision: "int8" to score on CPUs with integers of 8 bits, which is faster and less exact.
        device: "auto" is a GPU if there is one.
        num_gpus_per_worker: On Ray, the GPUs for each copy of the model. A fraction shares one.
        num_workers: Processes that fetch samples. By default, one for each core.
        overwrite: Replace the rows that an earlier job left in `out`.
        engine: "local" for `DataLoader` workers, "ray", or "ranks" to share the job among the processes
            that torchrun or SLURM has started. "auto" is Ray if it is running, RAY_ADDRESS is
            set, `data` is a Ray dataset or the machine has several GPUs.
    """
    job = prediction(
        new_job(
            "predict",
            data,
            read_options,
            key=key,
            stamp=stamp,
            version=version,
            prune=prune,
            expand=expand,
            limit=limit,
            num_workers=num_workers,
        ),
        model,
        Calling(column_list("inputs", inputs), postprocess, autocast, device, call=call, precision=precision),
        Batching(keep=column_list("keep", keep), collate_fn=collate_fn, batch_size=batch_size),
        preprocess_batch_size,
    )
    if num_gpus_per_worker is not None:
        job = replace(job, pool={"num_gpus_per_worker": num_gpus_per_worker})
    if job.calling.inputs == ():
        raise ValueError("inputs is empty. Name a field, or leave it out.")
    return run(job, out, engine_for(job, engine), overwrite=overwrite)


@takes_read_options
def export(
    data: Any,
    out: StrPath,
    *,
    key: FieldOrFunction = None,
    stamp: FieldOrFunction = None,
    prune: bool = False,
    expand: Expand | None = None,
    limit: int | None = None,
    num_workers: int | None = None,
    overwrite: bool = False,
    engine: str = "auto",
    **read_options: Any,
) -> Result:
    """Writes a dataset's samples into a folder of Parquet files. A second call does only what is missing.

    Args:
        data, key, stamp, prune, expand, limit, num_workers, overwrite, engine: As for `predict`.
        out: A folder, or a URI such as s3://bucket/photos.
    """
    job = new_job(
        "export",
        data,
        read_options,
        key=key,
        stamp=stamp,
        prune=prune,
        expand=expand,
        limit=limit,
        num_workers=num_workers,
    )
    return run(job, out, engine_for(job, engine), overwrite=overwrite)


def write_parquet(ds: Any, out: StrPath, *, overwrite: bool = False) -> Result:
    """Writes a Ray dataset, in order, into a folder with one schema. The same call again adds no row twice.

    Args:
        ds: A `ray.data.Dataset`.
        out: A folder, or a URI such as s3://bucket/rows.
        overwrite: Replace the rows that an earlier job left in `out`.
    """
    job = Job(call="write_parquet", data=ds)
    if not job.is_ray_dataset:
        raise TypeError(
            f"ds must be a ray.data.Dataset, but got a {type(ds).__name__}. Use export for any other."
        )
    return run(job, out, engine_for(job, "ray"), overwrite=overwrite)


def new_job(
    call: str,
    data: Any,
    read_options: dict[str, Any],
    *,
    key: FieldOrFunction,
    stamp: FieldOrFunction,
    prune: bool,
    num_workers: int | None,
    expand: Expand | None = None,
    version: str | None = None,
    limit: int | None = None,
) -> Job:
    for name, value in ("key", key), ("stamp", stamp):
        if not (isinstance(value, str | None) or callable(value)):
            raise TypeError(
                f"{name} must be a field's name or a function of (dataset, index), but got {value!r}."
            )
    if not (version is None or (isinstance(version, str) and version)):
        raise TypeError(f'version must be a name, such as "v3", but got {version!r}.')
    if not isinstance(prune, bool):
        raise TypeError(f"prune must be True or False, but got {prune!r}.")
    if expand is not None and not (callable(expand) and accepts(expand, 1)):
        raise TypeError(
            f"expand must be a function that takes one sample and yields some, but got {expand!r}."
        )
    if prune and limit is not None:
        raise ValueError(f"prune=True would remove every row past limit={limit!r}. Leave one of them out.")
    options = ReadOptions(**read_options)
    data = table_as_dataset(data, options)
    job = Job(
        call=call,
        data=data,
        options=options,
        key=key,
        stamp=stamp,
        expand=expand,
        version=version,
        prune=prune,
        num_workers=None if num_workers is None else whole_number("num_workers", num_workers, minimum=0),
        limit=None if limit is None else whole_number("limit", limit),
    )
    if job.is_ray_dataset:
        allowed = ReadOptions(max_errors=options.max_errors, verify=options.verify)
        if callable(key) or callable(stamp) or options != allowed:
            raise ValueError(
                "A Ray dataset is read already, so of the read options it takes only max_errors and verify, "
                "and only a column as key or stamp."
            )
    elif isinstance(data, DataLoader):
        return _from_loader(job, data)
    elif not is_factory(data):
        check_dataset(data, "Expected a dataset, or a function that returns one, but got")
    return job


def _from_loader(job: Job, loader: DataLoader[Any]) -> Job:
    if loader.batch_sampler is None:
        raise ValueError(
            "This DataLoader has batch_size=None, so its samples may be batches. Pass its dataset."
        )
    is_plain = loader.batch_size and type(loader.sampler) in (SequentialSampler, RandomSampler)
    if is_map_style(loader.dataset) and not is_plain:
        logger.warning(
            "The DataLoader's sampler is not used: every sample is read once. For fewer, pass a Subset."
        )
    collate_fn = None if loader.collate_fn is default_collate else loader.collate_fn
    return replace(
        job,
        data=loader.dataset,
        batching=Batching(collate_fn=collate_fn, batch_size=loader.batch_size, like_torch=True)
        if job.call == "predict"
        else None,
        # A stream's would shard it once more.
        worker_init_fn=loader.worker_init_fn if is_map_style(loader.dataset) else None,
    )


def prediction(
    job: Job, model: Any, calling: Calling, batching: Batching, preprocess_batch_size: Any, build: Any = None
) -> Job:
    """`build` gives the module for a checkpoint of weights alone."""
    functions = {"collate_fn": batching.collate_fn, "call": calling.call, "postprocess": calling.postprocess}
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function, but got {function!r}.")
    if calling.call is not None and not (accepts(calling.call, 2) or wants_samples(calling.call)):
        raise TypeError(
            f"call must take (model, batch) or (model, batch, samples), which {name_of(calling.call)} does "
            "not. An example is call=lambda model, batch: model.generate(**batch)."
        )
    check_autocast(calling.autocast)
    check_precision(calling)
    if calling.precision is not None:
        calling = replace(calling, device="cpu")
    if str(calling.device) not in ("auto", "cuda", "xpu"):  # Those may be a cluster's.
        resolve_device(calling.device)
    loaders = job.batching or Batching()
    size = (
        loaders.batch_size if batching.batch_size is None else whole_number("batch_size", batching.batch_size)
    )
    collate_fn = batching.collate_fn or loaders.collate_fn
    batching = replace(batching, batch_size=size, collate_fn=collate_fn, like_torch=loaders.like_torch)
    batching = replace(batching, inputs=calling.inputs, keeps_samples=calling.wants_samples)
    if is_instance(model, "ray.train", "Checkpoint"):
        from ray_torchsource._ray.predict.torch_predictor import as_torch_checkpoint
        from ray_torchsource._ray.preprocess.stages import plan_stages

        (checkpoint := as_torch_checkpoint(model))._check_trust()
        job = replace(job, preprocessor=checkpoint.get_preprocessor())
        stages = plan_stages(job.preprocessor, caller_size=preprocess_batch_size, fallback_size=size)
        model, batching = (
            partial(checkpoint._portable(with_preprocessor=False).get_model, build),
            replace(batching, stages=stages),
        )
    else:
        check_model(model, calling)
    return replace(job, model=model, calling=calling, batching=batching)


def engine_for(job: Job, engine: str) -> Callable[[Job, Folder], Engine]:
    """The function that starts the engine of this name."""
    if one_of("engine", engine, ENGINE_NAMES) == "auto":
        return automatic_engine(job)
    if engine != "ray" and needs_ray(job):
        raise ValueError(
            f'engine="{engine}" takes neither a Ray dataset nor an option for Ray\'s workers. Leave it out.'
        )
    return ENGINES[engine]


ENGINES: dict[str, Callable[[Job, Folder], Engine]] = {
    "local": LocalEngine,
    "ray": started_on_ray,
    "ranks": RankEngine,
}
