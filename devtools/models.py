"""Downloads the pretrained models that the tests and benchmarks then load offline."""

import sys
from pathlib import Path

from huggingface_hub import snapshot_download, try_to_load_from_cache

GPT2 = "openai-community/gpt2"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESNET = "timm/resnet18.a1_in1k"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MODELS = {
    MINILM: [
        *("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"),
        *("modules.json", "sentence_bert_config.json", "1_Pooling/config.json"),
    ],
    GPT2: ["config.json", "tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"],
    DISTILBERT: ["config.json", "tokenizer_config.json", "vocab.txt", "model.safetensors"],
    RESNET: ["config.json", "model.safetensors"],
}


def missing_files(name: str) -> list[str]:
    cached = {file: try_to_load_from_cache(name, file) for file in MODELS[name]}
    return [file for file, path in cached.items() if not (isinstance(path, str) and Path(path).exists())]


def main() -> None:
    """A failure costs only the tests of that model, which skip. The next run tries it again."""
    for name in filter(missing_files, MODELS):
        try:
            snapshot_download(name, allow_patterns=MODELS[name])
        except Exception as error:  # The client and its HTTP library raise many kinds.
            print(f"{name} could not be downloaded, so its tests will skip: {error}", file=sys.stderr)


if __name__ == "__main__":
    main()
