"""What to tell the user about a bottleneck, in the names of the arguments that their call takes."""

import math

# By phase, for the calls that take `monitor=`.
FOR_A_MONITOR = {
    "factory": "Each worker builds the dataset once, and that outweighs reading it. "
    "Make the factory cheaper, for instance with a stored file list, or lower override_num_blocks.",
    "waiting": "__getitem__ mostly waits, as for a disk or a network. "
    "Raise io_threads if the dataset is thread-safe, or num_shards for a stream.",
    "decoding": "__getitem__ is busy on the CPU. Add CPUs or nodes, raise override_num_blocks if "
    "some are idle, or store the samples decoded.",
    "conversion": "Copying samples into columns outweighs reading them. Return tensors or arrays of "
    "a small dtype, not Python lists or objects, and drop unused columns with select_columns.",
    "preprocessing": "The preprocessor takes the most time. "
    "Raise preprocess_batch_size, or give it more workers with its own concurrency.",
    "copies": "Moving batches to and from the model takes the most time. "
    "Raise batch_size, send a smaller dtype, and name only what the model needs in feature_columns.",
    "model": "The model takes the most time. Raise batch_size, "
    "set num_gpus_per_worker, or add workers with max_scoring_workers.",
}
NOTHING_YET = "No block has been reported. Datasets are lazy: consume this one first."


def for_a_job(on_decoding: str | None, *, on_ray: bool) -> dict[str, str]:
    """By phase, for `predict` and `export`. `on_decoding` names a faster decoder for this dataset, if any."""
    more = "Add CPUs or nodes" if on_ray else 'For more CPUs, join a cluster with engine="ray"'
    return FOR_A_MONITOR | {
        "factory": "Building the dataset and listing its keys outweighs the work that was left to do.",
        "decoding": f"__getitem__ is busy on the CPU. {on_decoding or more + '.'}",
        "conversion": "Collating samples outweighs reading them. Return tensors or arrays of a small dtype.",
        "preprocessing": f"collate_fn or the preprocessor takes the most time. {more}.",
        "copies": "Moving batches to and from the model takes the most time. Send uint8 and convert it in "
        "the model, and store less with postprocess.",
        "model": "The model takes the most time. Try autocast, another batch_size, or more GPUs.",
        "writing": "Writing Parquet takes the most time. Store fewer or smaller values.",
    }


def on_threads(name: str, seconds: float, cpu_seconds: float, io_threads: int) -> tuple[str, ...]:
    """For a plan, from what one sample of the dataset `name` costs. It is empty unless that mostly waits."""
    ratio = seconds / max(cpu_seconds, 1e-6)
    if io_threads > 1 or seconds < 1e-3 or ratio < 4:
        return ()
    threads = min(64, 2 ** round(math.log2(ratio)))
    return (
        f"{name} waits for {1 - 1 / ratio:.0%} of each sample's {seconds * 1e3:.1f} ms. "
        f"If its __getitem__ is thread-safe, pass io_threads={threads}.",
    )
