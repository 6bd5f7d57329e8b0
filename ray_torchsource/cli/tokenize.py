"""`ray-torchsource tokenize`."""

import dataclasses
import sys
from contextlib import ExitStack
from functools import partial

import click

from ray_torchsource.cli.console import Result, reporting

_STEPS = 1000


@click.command()
@click.option(
    "--input",
    "inputs",
    required=True,
    multiple=True,
    metavar="X",
    help="A file, folder or glob pattern (JSON, CSV, Parquet or text, compressed too), as a path or a URI, "
    "or a Hugging Face dataset. Repeat it to join several.",
)
@click.option(
    "--output-prefix",
    required=True,
    metavar="P",
    help="Write P_00000.ds, P_00001.ds and so on. It is a path or a URI.",
)
@click.option(
    "--tokenizer-name-or-path",
    "tokenizer",
    required=True,
    metavar="T",
    help="A model on the Hugging Face Hub, a model's folder, or a tokenizer.json.",
)
@click.option("--column", default="text", show_default=True, help="The column that holds the text.")
@click.option("--split", help="A Hugging Face dataset's split.  [default: train]")
@click.option("--subset", help="A Hugging Face dataset's configuration.")
@click.option(
    "--text-document",
    type=click.Choice(["line", "file"]),
    default="line",
    show_default=True,
    help="What one document is in a .txt file.",
)
@click.option(
    "--encoding", metavar="E", help="The text files' encoding, such as utf-16 or cp1252.  [default: utf-8]"
)
@click.option(
    "--quoting",
    type=click.Choice(["auto", "csv", "none"]),
    default="auto",
    show_default=True,
    help="Whether quotes wrap a table's cells (csv) or are text (none). auto refuses a TSV that fits both.",
)
@click.option(
    "--match-special-tokens",
    "match_special",
    is_flag=True,
    help="Turn text such as <|endoftext|> inside a document into that token.",
)
@click.option("--eos-token", help="The token that ends each document.  [default: the tokenizer's own]")
@click.option(
    "--shard-size",
    type=click.IntRange(min=1),
    default=100_000_000,
    show_default=True,
    help="Bytes of text in each output file.",
)
@click.option(
    "--num-workers", type=click.IntRange(min=1), help="Cores to use, except under torchrun.  [default: all]"
)
@click.option("--max-errors", type=click.IntRange(min=0), default=0, help="Bad lines that may be left out.")
@reporting
def tokenize(
    inputs: tuple[str, ...],
    output_prefix: str,
    tokenizer: str,
    column: str,
    split: str | None,
    subset: str | None,
    text_document: str,
    encoding: str | None,
    quoting: str,
    match_special: bool,
    eos_token: str | None,
    shard_size: int,
    num_workers: int | None,
    max_errors: int,
) -> Result:
    """Turn text into token files for Nanoset.

    It runs on Ray (the cluster at RAY_ADDRESS, or one of its own), or on the ranks of torchrun.
    After an interruption, the same command goes on from the last finished file.
    """
    from ray_torchsource._core.launchers import is_under_torchrun, own_rank
    from ray_torchsource._jobs.tokenize.corpus import Corpus
    from ray_torchsource._jobs.tokenize.encoder import Workers
    from ray_torchsource._jobs.tokenize.job import tokenize_corpus
    from ray_torchsource._jobs.tokenize.on_ray import on_ray

    with ExitStack() as stack:
        workers: Workers = partial(on_ray, num_workers=num_workers)
        if is_under_torchrun():
            from ray_torchsource._jobs.tokenize import on_ranks as ranks

            if own_rank().index:
                ranks.serve()
                click.get_current_context().exit()
            stack.enter_context(ranks.leading())
            workers = ranks.on_ranks
        corpus = Corpus(
            inputs,
            column=column,
            split=split,
            subset=subset,
            whole_text=text_document == "file",
            encoding=encoding,
            quoting=quoting,
            max_errors=max_errors,
        )
        bar = stack.enter_context(click.progressbar(length=_STEPS, label="Tokenising", file=sys.stderr))
        summary = tokenize_corpus(
            corpus,
            output_prefix,
            tokenizer=tokenizer,
            eos_token=eos_token,
            match_special=match_special,
            shard_size=shard_size,
            workers=workers,
            on_progress=lambda fraction: bar.update(max(0, int(fraction * _STEPS) - bar.pos)),
        )
        bar.update(_STEPS - bar.pos)
    text = (
        f"{summary.output_prefix}: {summary.tokens:,} tokens ({summary.dtype}) from {summary.documents:,} "
        f"documents, {summary.empty_documents:,} empty and {summary.bad_lines:,} bad left out; "
        f"shards: {summary.shards:,}, of which {summary.shards_reused:,} were finished before."
    )
    return Result(text, dataclasses.asdict(summary))
