"""Fine-tunes a small language model to say what Python's functions do, on packed examples.

    python -m examples.fine_tune_packed
    torchrun --standalone --nproc-per-node 2 -m examples.fine_tune_packed

The questions and answers come from the docstrings of Python's own modules. Run it again after an
interruption, and it goes on from its last checkpoint.
"""

import argparse
import inspect
import math
import operator
import os
import statistics
from pathlib import Path

import torch
import transformers

import ray_torchsource as rts
from ray_torchsource.huggingface import Trainer

MODEL = "distilbert/distilgpt2"
LENGTH = 128


def questions_and_answers() -> list[tuple[str, str]]:
    pairs = []
    for module in math, operator, os, statistics:
        for name, function in inspect.getmembers(module, inspect.isroutine):
            if not name.startswith("_") and function.__doc__:
                answer = function.__doc__.strip().splitlines()[0]
                pairs.append((f"What does {module.__name__}.{name} do?\n", answer))
    return pairs


def tokenised(tokenizer, question: str, answer: str) -> dict[str, list[int]]:
    """The model learns the answer alone, since the question's labels are -100."""
    asked = tokenizer.encode(question)
    answered = [*tokenizer.encode(answer), tokenizer.eos_token_id]
    return {"input_ids": asked + answered, "labels": [-100] * len(asked) + answered}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("out/packed"), help="where the checkpoints go")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    examples = [tokenised(tokenizer, question, answer) for question, answer in questions_and_answers()]
    rows = rts.Packed(examples, LENGTH, pad_id=tokenizer.eos_token_id)
    print(rows)

    arguments = transformers.TrainingArguments(
        str(options.folder),
        max_steps=options.steps,
        per_device_train_batch_size=2,
        learning_rate=1e-4,
        logging_steps=5,
        logging_first_step=True,
        save_steps=10,
        save_total_limit=1,
        use_cpu=not torch.accelerator.is_available(),
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    trainer = Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
    trainer.train(resume_from_checkpoint=any(options.folder.glob("checkpoint-*")))


if __name__ == "__main__":
    main()
