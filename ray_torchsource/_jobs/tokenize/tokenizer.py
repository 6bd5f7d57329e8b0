"""Finding a tokenizer and the token that ends a document."""

import json
import os
from pathlib import Path
from typing import Any

from ray_torchsource._core.checks import require
from ray_torchsource._core.storage import is_uri
from ray_torchsource._jobs.tokenize.encoder import Encoder, parse

_CONFIG = "tokenizer_config.json"


def load_encoder(name: str, eos_token: str | None, match_special: bool) -> Encoder:
    """`name` is a tokenizer.json, a model's folder, or a model on the Hugging Face Hub."""
    require("tokenizers", extra="tokenize")
    if is_uri(name):
        raise ValueError("The tokenizer is a URI. Name a model on the Hugging Face Hub, or a local copy.")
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
    return Encoder(definition, vocabulary[end], 2 if max(vocabulary.values()) < 2**16 else 4, match_special)


def _read(name: str, eos_token: str | None) -> tuple[str, str | None]:
    # Importing transformers takes seconds, so it serves only the models that have no tokenizer.json.
    if os.path.isfile(name):
        file, name = Path(name), os.path.dirname(name) or "."
    elif found := _model_file(name, "tokenizer.json"):
        file = found
    else:
        _model_file(name, _CONFIG)  # transformers goes on without it if its download fails.
        converted = require("transformers", extra="tokenize").AutoTokenizer.from_pretrained(
            name, trust_remote_code=False
        )
        if set(converted.get_vocab()) <= set(converted.all_special_tokens):
            raise ValueError("it has no vocabulary file")
        return converted.backend_tokenizer.to_str(), converted.eos_token or converted.sep_token
    definition = file.read_text(encoding="utf-8-sig")
    return definition, eos_token or _end_token(name, definition)


def _end_token(name: str, definition: str) -> str | None:
    named = _settings(name, _CONFIG)
    if not named.get("eos_token"):
        named = _settings(name, "special_tokens_map.json") | named
    if token := named.get("eos_token") or named.get("sep_token"):
        return token["content"] if isinstance(token, dict) else token
    number = _settings(name, "config.json").get("eos_token_id")
    return parse(definition).id_to_token(number) if isinstance(number, int) else None


def _settings(name: str, filename: str) -> dict[str, Any]:
    file = _model_file(name, filename)
    return json.loads(file.read_bytes()) if file else {}


def _model_file(name: str, filename: str) -> Path | None:
    """None if the model has no such file. Not knowing is an error, since the file can change the tokens."""
    if os.path.isdir(name):
        return Path(name, filename) if os.path.lexists(Path(name, filename)) else None
    from huggingface_hub import _CACHED_NO_EXIST, errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(name, filename))
    except errors.LocalEntryNotFoundError as error:
        # Offline, a cache that holds the configuration stands for the model.
        is_offline = isinstance(error.__cause__, errors.OfflineModeIsEnabled) and filename != _CONFIG
        if is_offline or try_to_load_from_cache(name, filename) is _CACHED_NO_EXIST:
            return None
        raise OSError(f"{filename} could not be downloaded, so try again: {error}") from error
    except errors.EntryNotFoundError:
        return None
