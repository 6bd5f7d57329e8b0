"""What to do about each bottleneck, in the words of a whole job's arguments."""

from ray_torchsource._core.report import ADVICE
from ray_torchsource._jobs.work import Source


def advice_for(source: Source, *, on_ray: bool) -> dict[str, str]:
    more = "Add CPUs or nodes" if on_ray else 'For more CPUs, join a cluster with engine="ray"'
    return ADVICE | {
        "factory": "Building the dataset and listing its keys outweighs the work that was left to do.",
        "decoding": f"__getitem__ is busy on the CPU. {source.decoding_advice or more + '.'}",
        "conversion": "Collating samples outweighs reading them. Return tensors or arrays of a small dtype.",
        "preprocessing": f"collate_fn or the preprocessor takes the most time. {more}.",
        "copies": "Moving batches to and from the model takes the most time. Send uint8 and convert it in "
        "the model, and store less with postprocess.",
        "model": "The model takes the most time. Try autocast, another batch_size, or more GPUs.",
        "writing": "Writing Parquet takes the most time. Store fewer or smaller values.",
    }
