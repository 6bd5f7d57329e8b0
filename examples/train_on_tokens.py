"""Tokenises two real texts with GPT-2's tokenizer, and trains a tiny language model on a blend of them.

    torchrun --standalone --nproc-per-node 2 -m examples.train_on_tokens

The texts come with Python: its language reference, and the source of one of its modules.
"""

import argparse
import inspect
import os
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn

import ray_torchsource as rts

TOKENIZER, VOCABULARY = "openai-community/gpt2", 50_257
WEIGHTS = {"reference": 0.8, "code": 0.2}
SEQUENCE_LENGTH, BATCH_SIZE = 32, 8


class TinyModel(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.recur = nn.GRU(width, width, batch_first=True)
        self.score = nn.Linear(width, VOCABULARY)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.score(self.recur(self.embed(ids))[0])


def tokenise(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    texts = {"reference": "\n".join(topics.values()), "code": inspect.getsource(argparse)}
    # Only this rank runs the command, so it must not take itself for one of torchrun's.
    alone = {name: value for name, value in os.environ.items() if name != "TORCHELASTIC_RUN_ID"}
    for name, text in texts.items():
        (folder / f"{name}.txt").write_text(text, encoding="utf-8")
        command = [sys.executable, "-m", "ray_torchsource.cli", "tokenize", "--text-document", "file"]
        command += ["--input", f"{folder / name}.txt", "--output-prefix", str(folder / name)]
        subprocess.run([*command, "--tokenizer-name-or-path", TOKENIZER], env=alone, check=True)


def train(folder: Path, steps: int) -> None:
    blend = rts.Nanoset(
        {folder / name: weight for name, weight in WEIGHTS.items()},
        sequence_length=SEQUENCE_LENGTH,
        num_samples=steps * BATCH_SIZE * dist.get_world_size(),
    )
    # The blend is shuffled already, and setup_dataloader gives each rank its own share of it.
    loader = rts.setup_dataloader(torch.utils.data.DataLoader(blend, batch_size=BATCH_SIZE), device="cpu")
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(TinyModel())
    optimiser = torch.optim.Adam(model.parameters(), lr=0.03)
    for step, batch in enumerate(loader, 1):
        inputs, labels = batch["input_ids"][:, :-1], batch["input_ids"][:, 1:]
        loss = nn.functional.cross_entropy(model(inputs).flatten(0, 1), labels.flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if dist.get_rank() == 0 and (step in (1, steps) or step % 10 == 0):
            print(f"step {step}: loss {loss.item():.2f}", flush=True)
    if dist.get_rank() == 0:
        for number, name in enumerate(WEIGHTS):
            print(f"{name}: {(blend.dataset_index == number).sum()} of {len(blend)} samples")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("out/tokens"), help="where the tokens go")
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("run it as: torchrun --standalone --nproc-per-node 2 -m examples.train_on_tokens")
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        tokenise(options.folder)
    dist.barrier()
    train(options.folder, options.steps)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
