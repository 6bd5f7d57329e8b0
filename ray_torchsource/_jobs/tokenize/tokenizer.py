"""Finding a tokenizer and the token that ends a document."""

import json
import os
from pathlib import Path
from typing import Any

from ray_torchsource._core.checks import require
from ray_torchsource._jobs.tokenize.encoder import Encoder, parse


def load_encoder(name: str, eos_token: str | None) -> Encoder:
    """`name` is a tokenizer.json, a model's folder, or a model on the Hugging Face Hub."""
    require("tokenizers", extra="tokenize")
    if (name.startswith((".", "/")) or name.endswith(".json")) and not os.path.exists(name):
        raise FileNotFoundError(f"The tokenizer {name!r} does not exist. Check its path.")
    try:
        definition, usual_end = _read(name, eos_token)
        vocabulary = parse(definition).get_vocab()
    except ImportError:
        raise
    except Exception as error:  # `tokenizers` raises plain Exception.
        raise ValueError(
            f"The tokenizer {name!r} could not be loaded ({' '.join(str(error).split())}). "
            "Name a model on the Hugging Face Hub, a model's folder, or a tokenizer.json."
        ) from error
    end = usual_end if eos_token is None else eos_token
    if end is None:
        raise ValueError(f"The tokenizer {name!r} names no token that ends a document. Pass --eos-token.")
    if end not in vocabulary:
        raise ValueError(f"The tokenizer {name!r} has no token {end!r}. Pass one of its own as --eos-token.")
    return Encoder(definition, vocabulary[end], 2 if max(vocabulary.values()) < 2**16 else 4)


def _read(name: str, eos_token: str | None) -> tuple[str, str | None]:
    # Importing transformers takes seconds, so it serves only the models that have no tokenizer.json.
    if os.path.isfile(name):
        file, name = Path(name), os.path.dirname(name) or "."
    elif found := _model_file(name, "tokenizer.json"):
        file = found
    else:
        converted = require("transformers", extra="tokenize").AutoTokenizer.from_pretrained(
            name, trust_remote_code=False
        )
        if set(converted.get_vocab()) <= set(converted.all_special_tokens):
            raise ValueError("it has no vocabulary file")
        return converted.backend_tokenizer.to_str(), converted.eos_token or converted.sep_token
    definition = file.read_text(encoding="utf-8-sig")
    return definition, eos_token or _end_token(name, definition)


def _end_token(name: str, definition: str) -> str | None:
    named = {**_settings(name, "special_tokens_map.json"), **_settings(name, "tokenizer_config.json")}
    if token := named.get("eos_token") or named.get("sep_token"):
        return token["content"] if isinstance(token, dict) else token
    number = _settings(name, "config.json").get("eos_token_id")
    return parse(definition).id_to_token(number) if isinstance(number, int) else None


def _settings(name: str, filename: str) -> dict[str, Any]:
    file = _model_file(name, filename)
    return json.loads(file.read_bytes()) if file else {}


def _model_file(name: str, filename: str) -> Path | None:
    if os.path.isdir(name):
        return Path(name, filename) if Path(name, filename).is_file() else None
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(name, filename))
    except EntryNotFoundError:
        return None
