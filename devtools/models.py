"""Downloads the pretrained models that the tests and benchmarks then load offline.

With `--release`, it also downloads the larger ones, which only `make release` and `make bench` need.
"""

import sys
from pathlib import Path

from huggingface_hub import snapshot_download, try_to_load_from_cache

GPT2 = "openai-community/gpt2"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESNET = "timm/resnet18.a1_in1k"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"
DETR = "facebook/detr-resnet-50"
FLAN_T5 = "google/flan-t5-small"
DISTILGPT2 = "distilbert/distilgpt2"
RESNET_50 = "timm/resnet50.a1_in1k"
DINOV2 = "facebook/dinov2-small"
DISTILBERT_BASE = "distilbert/distilbert-base-uncased"
WAV2VEC2 = "facebook/wav2vec2-base-960h"
ONLY_FOR_A_RELEASE = (WHISPER, DETR, FLAN_T5, DISTILGPT2, RESNET_50, DINOV2, DISTILBERT_BASE, WAV2VEC2)
MODELS = {
    MINILM: [
        *("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"),
        *("modules.json", "sentence_bert_config.json", "1_Pooling/config.json"),
    ],
    GPT2: ["config.json", "tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"],
    DISTILBERT: ["config.json", "tokenizer_config.json", "vocab.txt", "model.safetensors"],
    RESNET: ["config.json", "model.safetensors"],
    RESNET_50: ["config.json", "model.safetensors"],
    DINOV2: ["config.json", "model.safetensors"],
    DISTILBERT_BASE: ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"],
    WAV2VEC2: ["config.json", "model.safetensors"],
    WHISPER: [
        *("config.json", "generation_config.json", "preprocessor_config.json", "model.safetensors"),
        *("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt", "normalizer.json"),
        *("added_tokens.json", "special_tokens_map.json"),
    ],
    DETR: ["config.json", "preprocessor_config.json", "model.safetensors"],
    DISTILGPT2: [
        *("config.json", "generation_config.json", "model.safetensors"),
        *("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"),
    ],
    FLAN_T5: [
        *("config.json", "generation_config.json", "model.safetensors"),
        *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    ],
}


def missing_files(name: str) -> list[str]:
    cached = {file: try_to_load_from_cache(name, file) for file in MODELS[name]}
    return [file for file, path in cached.items() if not (isinstance(path, str) and Path(path).exists())]


def main() -> None:
    """A failure costs only the tests of that model, which skip. The next run tries it again."""
    names = [name for name in MODELS if "--release" in sys.argv or name not in ONLY_FOR_A_RELEASE]
    for name in filter(missing_files, names):
        try:
            snapshot_download(name, allow_patterns=MODELS[name])
        except Exception as error:  # The client and its HTTP library raise many kinds.
            print(f"{name} could not be downloaded, so its tests will skip: {error}", file=sys.stderr)


if __name__ == "__main__":
    main()
