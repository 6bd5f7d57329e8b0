"""Downloads the pretrained models that the tests and benchmarks then load offline."""

from huggingface_hub import snapshot_download

TOKENIZER_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "vocab.*", "merges.txt"]
MODELS = {
    "openai-community/gpt2": TOKENIZER_FILES,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": [*TOKENIZER_FILES, "model.safetensors"],
    "timm/resnet18.a1_in1k": ["config.json", "model.safetensors"],
}

if __name__ == "__main__":
    for name, files in MODELS.items():
        snapshot_download(name, allow_patterns=files)
