import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from devtools.models import DISTILBERT, GPT2
from ray_torchsource._jobs.tokenize import job, on_ray
from ray_torchsource._jobs.tokenize.destination import Destination
from tests import SAMPLES
from tests._jobs.tokenize.conftest import arguments, files, save_byte_tokenizer

LINES = [f"line {number}: {'é' * (number % 7)}" for number in range(200)]
SHARDS = ("--shard-size", "500")
COMMAND = "from ray_torchsource.cli.tokenize import tokenize; tokenize()"


@pytest.fixture(autouse=True)
def _text(run):
    Path("a.txt").write_text("\n".join(LINES), encoding="utf-8")


def joined(folder, dtype="<u2"):
    return np.concatenate([np.fromfile(path, dtype) for path in sorted(Path(folder).glob("*.ds"))]).tolist()


@pytest.mark.parametrize(("eos", "dtype"), [(65_535, "uint16"), (65_536, "uint32")])
def test_every_document_is_written_whole_in_the_width_that_the_vocabulary_needs(run, eos, dtype):
    from ray_torchsource import Nanoset

    save_byte_tokenizer("large", eos)
    summary = run("a.txt", *SHARDS, tokenizer="large")
    expected = [token for line in LINES for token in [*line.encode(), eos]]
    assert joined("out", dtype) == expected
    assert (summary["dtype"], summary["documents"], summary["tokens"]) == (dtype, 200, len(expected))
    ds = Nanoset("out/p", sequence_length=1)
    assert len(ds) == len(expected) - summary["shards"]
    assert max(int(sample["input_ids"].max()) for sample in ds) == eos


@pytest.mark.model(GPT2)
def test_gpt2_gives_the_files_that_datatrove_writes_and_reads(run):
    from datatrove.data import Document
    from datatrove.pipeline.tokens.tokenizer import DocumentTokenizer
    from datatrove.utils.dataset import DatatroveFolderDataset

    run("a.txt", tokenizer=GPT2)
    step = DocumentTokenizer("theirs", GPT2, eos_token="<|endoftext|>", shuffle_documents=False)
    step.run(Document(line, str(i)) for i, line in enumerate(LINES))
    ours, theirs = files("out"), {Path(name).suffix: content for name, content in files("theirs").items()}
    assert (ours["p_00000.ds"], ours["p_00000.ds.index"]) == (theirs[".ds"], theirs[".index"])
    assert ours["p_00000.ds.metadata"].splitlines()[:2] == theirs[".metadata"].splitlines()[:2]
    reader = DatatroveFolderDataset("out", 7, filename_pattern="*.ds", return_positions=True)
    assert reader[1]["input_ids"].tolist() == joined("out")[8:16]


@pytest.mark.model(DISTILBERT)
def test_a_model_without_a_tokenizer_json_is_converted(run):
    Path("a.txt").write_text("Hello world")
    run("a.txt", tokenizer=DISTILBERT)
    assert joined("out") == [7592, 2088, 102]


def test_a_bare_tokenizer_file_needs_an_eos_token(run):
    shutil.copy("bytes/tokenizer.json", "bare.json")
    with pytest.raises(ValueError, match=r"bare\.json.*Pass --eos-token"):
        run("a.txt", tokenizer="bare.json")
    with pytest.raises(ValueError, match="has no token '</s>'"):
        run("a.txt", "--eos-token", "</s>", tokenizer="bare.json")
    with pytest.raises(ValueError, match=r"'a\.txt' could not be loaded"):
        run("a.txt", tokenizer="a.txt")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        run("a.txt", tokenizer="./absent")
    run("a.txt", "--eos-token", "<0x00>", tokenizer="bare.json")
    assert joined("out").count(0) == 200


@pytest.mark.model(GPT2)
def test_a_special_tokens_text_stays_text(run):
    Path("a.txt").write_text("a<|endoftext|>b")
    run("a.txt", tokenizer=GPT2)
    assert joined("out") == [64, 27, 91, 437, 1659, 5239, 91, 29, 65, 50256]
    run("a.txt", "--match-special-tokens", tokenizer=GPT2, prefix="matched/p")
    assert joined("matched") == [64, 50256, 65, 50256]
    with pytest.raises(ValueError, match="was made without --match-special-tokens"):
        run("a.txt", "--match-special-tokens", tokenizer=GPT2)


@pytest.mark.parametrize("special", [True, False])
def test_it_stays_text_when_the_models_own_vocabulary_has_it(run, special):
    from tokenizers import AddedToken, Tokenizer, models

    tokenizer = Tokenizer(models.Unigram([("</s>", 0.0), *((letter, -5.0) for letter in "</s>")]))
    tokenizer.add_tokens([AddedToken("</s>", special=special)])
    tokenizer.save("unigram.json")
    Path("a.txt").write_text("s</s>")
    run("a.txt", "--eos-token", "</s>", tokenizer="unigram.json")
    assert joined("out") == [3, 1, 2, 3, 4, 0]


@pytest.mark.model(GPT2)
def test_a_prefix_of_the_first_release_goes_on_but_never_into_a_mix(run):
    shutil.copytree(SAMPLES / "tokenize_v1", "out")
    again = partial(run, "a.txt", "--shard-size", "5", tokenizer=GPT2, prefix="out/hello")
    Path("a.txt").write_text("Hello world\nHello again, world")
    assert again()["shards_reused"] == 2
    record = Path("out/hello.tokenize.json")
    record.write_text(record.read_text().replace('"complete": true', '"complete": false'))
    Path("a.txt").write_text("Hello world\nHello again, world\na<|endoftext|>b")
    with pytest.raises(ValueError, match="goes on only with --match-special-tokens"):
        again()
    assert again("--match-special-tokens")["shards_reused"] == 2
    assert joined("out")[-4:] == [64, 50256, 65, 50256]


@pytest.mark.parametrize("lost", ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"])
def test_a_download_that_fails_is_not_taken_for_an_absent_file(run, monkeypatch, lost):
    from huggingface_hub.errors import LocalEntryNotFoundError

    def download(name, filename):
        if filename == lost:
            raise LocalEntryNotFoundError("no connection")
        return f"bytes/{filename}"

    Path("bytes/tokenizer_config.json").write_text("{}")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(ValueError, match=f"{lost} could not be downloaded"):
        run("a.txt", tokenizer="some/model")


def test_a_tokenizers_uri_is_refused_without_printing_its_secret(run):
    with pytest.raises(ValueError, match="is a URI") as refusal:
        run("a.txt", tokenizer="s3://key:secret@bucket/x")
    assert "secret" not in str(refusal.value)


def test_ray_writes_the_same_bytes_with_any_number_of_workers(run, cluster, monkeypatch):
    run("a.txt", *SHARDS, "--num-workers", "1")
    monkeypatch.setattr(job, "PIECE_BYTES", 60)
    monkeypatch.setattr(on_ray, "HEAD_PIECES", 2)
    for number, options in enumerate([("--num-workers", "1"), ("--num-workers", "3"), ()]):
        run("a.txt", *SHARDS, *options, prefix=f"ray{number}/p")
        assert files(f"ray{number}") == files("out")
    assert cluster.is_initialized()


def ray_of_the_command(run, address):
    """Runs the command in its own process on more pieces than threads take, and returns the Ray it used."""
    script = (
        "import ray\n"
        "shutdown = ray.shutdown\n"
        "def note(**options):\n"
        "    if ray.is_initialized(): open('used', 'w').write(ray.get_runtime_context().gcs_address)\n"
        "    shutdown(**options)\n"
        f"ray.shutdown = note\n{COMMAND}"
    )
    command = [sys.executable, "-c", script, *arguments("a.txt", "--shard-size", "20", "--json")]
    printed = subprocess.check_output(command, env={**os.environ, "RAY_ADDRESS": address})
    assert json.loads(printed)["shards"] > on_ray.HEAD_PIECES
    run("a.txt", prefix="one/p")
    assert joined("out") == joined("one")
    return Path("used").read_text()


def test_ray_writes_on_the_cluster_at_ray_address(run, cluster):
    address = cluster.get_runtime_context().gcs_address
    assert ray_of_the_command(run, address) == address


@pytest.mark.release
def test_without_an_address_it_starts_a_ray_of_its_own(run, cluster):
    assert ray_of_the_command(run, "") != cluster.get_runtime_context().gcs_address


def torchrun(*args):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launcher, "--nproc-per-node", "2", "-m", "ray_torchsource.cli", "tokenize", *args]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)


@pytest.mark.release
def test_torchrun_writes_the_same_bytes(run):
    assert run("a.txt", "--shard-size", "700")["shards"] % 2 == 1
    result = torchrun(*arguments("a.txt", "--shard-size", "700", prefix="ranks/p"))
    assert result.returncode == 0, result.stderr
    assert files("ranks") == files("out")
    assert result.stdout.count("200 documents") == 1


@pytest.mark.release
def test_under_torchrun_bad_input_ends_all_ranks_with_one_message():
    Path("a.jsonl").write_text('{"body": "x"}')
    result = torchrun(*arguments("a.jsonl"))
    assert result.returncode != 0
    assert result.stderr.count("has no column 'text'") == 1
    assert "Connection closed" not in result.stderr


def test_after_a_kill_it_goes_on_without_redoing_finished_shards(run):
    from ray_torchsource import Nanoset

    # Dies with the third shard's tokens written and its side files in place, just before it would appear.
    script = (
        "import os, sys\n"
        "def die(event, args):\n"
        "    if event == 'os.rename' and str(args[1]).endswith('00002.ds'): os.kill(os.getpid(), 9)\n"
        f"sys.addaudithook(die)\n{COMMAND}"
    )
    assert (
        subprocess.run([sys.executable, "-c", script, *arguments("a.txt", *SHARDS)]).returncode
        == -signal.SIGKILL
    )
    finished = {path: path.stat().st_ino for path in Path("out").glob("*.ds")}
    with pytest.raises(ValueError, match="unfinished"):
        Nanoset("out", sequence_length=4)
    assert run("a.txt", *SHARDS)["shards_reused"] == len(finished) == 2
    assert finished == {path: path.stat().st_ino for path in finished}
    run("a.txt", *SHARDS, prefix="clean/p")
    assert files("out") == files("clean")


def test_only_damaged_shards_are_made_again(run):
    shards, whole = run("a.txt", *SHARDS)["shards"], files("out")
    assert run("a.txt", *SHARDS)["shards_reused"] == shards
    os.remove("out/p_00001.ds")
    os.truncate("out/p_00003.ds.index", 8)
    assert run("a.txt", *SHARDS)["shards_reused"] == shards - 2
    assert files("out") == whole


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        ([*LINES[:90], LINES[90].upper(), *LINES[91:]], SHARDS, "other input"),
        ([*LINES, "more"], SHARDS, "other input"),
        (LINES[:50], SHARDS, "other input"),
        (LINES, (*SHARDS, "--eos-token", "<0x00>"), "another tokenizer"),
        (LINES, (), "--shard-size 500"),
    ],
)
def test_a_prefix_is_never_mixed_with_other_work(run, lines, options, message):
    run("a.txt", *SHARDS)
    before = files("out")
    Path("a.txt").write_text("\n".join(lines), encoding="utf-8")
    with pytest.raises(ValueError, match=f"out/p was made .*{message}"):
        run("a.txt", *options)
    assert files("out") == before


@pytest.mark.parametrize("lines", [["one"], ["one", "two", "six"]])
def test_other_input_is_noticed_at_a_shards_edge(run, lines):
    Path("a.txt").write_text("one\ntwo")
    run("a.txt", "--shard-size", "3")
    Path("a.txt").write_text("\n".join(lines))
    with pytest.raises(ValueError, match="other input"):
        run("a.txt", "--shard-size", "3")


def test_a_failed_run_leaves_no_part_of_a_shard(run, monkeypatch):
    monkeypatch.setattr(job, "PIECE_BYTES", 60)
    for content, message in [
        ('{"text": "some words"}\n' * 99 + "{", "line 100"),
        ('{"text": ""}', "no text"),
    ]:
        Path("a.jsonl").write_text(content)
        with pytest.raises(ValueError, match=message):
            run("a.jsonl")
        assert files("out") == {}


def test_a_prefix_that_is_in_use_or_is_no_prefix_is_refused(run):
    with Destination("out/p").locked(), pytest.raises(ValueError, match="Another tokenize is writing out/p"):
        run("a.txt")
    Path("out/p_00000.ds").write_bytes(b"theirs")
    with pytest.raises(ValueError, match="out/p has files"):
        run("a.txt")
    with pytest.raises(ValueError, match="ends in a name"):
        run("a.txt", prefix="out/")
    assert files("out") == {"p_00000.ds": b"theirs"}
