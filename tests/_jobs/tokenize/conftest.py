import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from ray_torchsource.cli.tokenize import tokenize


def save_byte_tokenizer(folder, eos_id=256):
    """A real tokenizer whose ids are the text's UTF-8 bytes, so that a test knows every answer."""
    from tokenizers import Tokenizer, models

    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    vocabulary |= {f"<unused{number}>": number for number in range(256, eos_id)} | {"<end>": eos_id}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    # Published tokenizers often carry these two, and neither may touch a document.
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=50)
    Path(folder).mkdir()
    tokenizer.save(f"{folder}/tokenizer.json")
    Path(folder, "tokenizer_config.json").write_text('{"eos_token": {"content": "<end>"}}')


def arguments(source, *options, prefix="out/p", tokenizer="bytes"):
    return ["--input", source, "--output-prefix", prefix, "--tokenizer-name-or-path", tokenizer, *options]


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.suffix != ".lock"}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command in an empty folder, and returns what it prints."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    save_byte_tokenizer("bytes")

    def run(source, *args, **kwargs):
        result = CliRunner().invoke(
            tokenize, arguments(source, *args, "--json", **kwargs), catch_exceptions=False
        )
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    return run
