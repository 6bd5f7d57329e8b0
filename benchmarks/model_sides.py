"""`python -m benchmarks.model_sides SIDE BATCH_SIZE DATA OUT` does one job, as that side's manual advises.

Each side leaves Parquet files with the columns `key` and `predictions`, which is a text. All decode greedily.
"""

import json
import sys
from pathlib import Path

from benchmarks.inputs import RATE

WHISPER = "openai/whisper-tiny"
FLAN_T5 = "google/flan-t5-small"
TRANSCRIBING = {"language": "en", "task": "transcribe", "num_beams": 1, "max_new_tokens": 128}
ANSWERING = {"max_new_tokens": 16}


def write(out, keys, texts):
    import pyarrow as pa
    import pyarrow.parquet as pq

    Path(out).mkdir()
    pq.write_table(pa.table({"key": keys, "predictions": texts}), f"{out}/0.parquet")


def whisper_ours(size, root, out):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    import ray_torchsource as rts

    processor = WhisperProcessor.from_pretrained(WHISPER)

    def features(clips):
        sounds = [clip["audio"].numpy() for clip in clips]
        return processor(sounds, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)

    def transcribe(model, batch):
        return processor.batch_decode(model.generate(**batch, **TRANSCRIBING), skip_special_tokens=True)

    model = WhisperForConditionalGeneration.from_pretrained(WHISPER)
    clips = rts.AudioFolder(root, sample_rate=RATE)
    rts.predict(model, clips, out, collate_fn=features, call=transcribe, batch_size=size, engine="local")


def whisper_pipeline(size, root, out):
    import soundfile
    from transformers import pipeline

    transcribe = pipeline("automatic-speech-recognition", WHISPER)
    paths = sorted(map(str, Path(root).glob("*.flac")))
    sounds = (soundfile.read(path, dtype="float32")[0] for path in paths)
    answers = transcribe(sounds, batch_size=size, generate_kwargs=TRANSCRIBING)
    write(out, paths, [answer["text"] for answer in answers])


def whisper_daft(size, root, out):
    import io
    import os

    import daft
    import numpy as np
    import soundfile
    import torch
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor = WhisperProcessor.from_pretrained(WHISPER)

    @daft.func(return_dtype=daft.DataType.tensor(daft.DataType.float32()))
    def features(content):
        sound, _ = soundfile.read(io.BytesIO(content), dtype="float32")
        return processor(sound, sampling_rate=RATE).input_features[0]

    @daft.cls(max_concurrency=1)
    class Transcribe:
        def __init__(self):
            self.model = WhisperForConditionalGeneration.from_pretrained(WHISPER)
            torch.set_num_threads(len(os.sched_getaffinity(0)))

        @daft.method.batch(return_dtype=daft.DataType.string(), batch_size=size)
        def __call__(self, spectrograms):
            with torch.inference_mode():
                batch = torch.from_numpy(np.stack(spectrograms.to_pylist()))
                tokens = self.model.generate(batch, **TRANSCRIBING)
            return processor.batch_decode(tokens, skip_special_tokens=True)

    texts = Transcribe()(features(daft.col("path").download()))
    files = daft.from_glob_path(f"{root}/*.flac")
    files.select(daft.col("path").alias("key"), texts.alias("predictions")).write_parquet(out)


def _flan_t5():
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(FLAN_T5)

    def tokenize(prompts):
        return tokenizer(prompts, padding=True, truncation=True, return_tensors="pt")

    def answer(model, batch):
        return tokenizer.batch_decode(model.generate(**batch, **ANSWERING), skip_special_tokens=True)

    return AutoModelForSeq2SeqLM.from_pretrained(FLAN_T5), tokenize, answer


def t5_ours(size, path, out):
    import ray_torchsource as rts

    model, tokenize, answer = _flan_t5()
    prompts = json.loads(Path(path).read_text())
    rts.predict(model, prompts, out, collate_fn=tokenize, call=answer, batch_size=size, engine="local")


def t5_loop(size, path, out):
    """transformers 5 has no pipeline for an encoder and decoder, and advises `generate` on padded batches."""
    import torch

    model, tokenize, answer = _flan_t5()
    prompts = json.loads(Path(path).read_text())
    answers = []
    with torch.inference_mode():
        for start in range(0, len(prompts), size):
            answers += answer(model, tokenize(prompts[start : start + size]))
    write(out, list(range(len(prompts))), answers)


if __name__ == "__main__":
    side, size, data, out = sys.argv[1:]
    globals()[side](None if size == "None" else int(size), data, out)
