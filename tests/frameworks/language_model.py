"""A tiny language model, its data, and a Trainer for both."""

import random

import torch
import transformers
from torch.utils.data import Dataset, IterableDataset

from ray_torchsource.huggingface import Trainer

VOCABULARY = 128


def row(index):
    """Its first token is its index. Rows differ in their number of labels."""
    tokens = torch.tensor([index, *((index * 7 + step * step) % VOCABULARY for step in range(5))])
    labels = tokens.clone()
    labels[2 + index % 4 :] = -100
    return {"input_ids": tokens, "labels": labels}


def with_noise(sample):
    sample["input_ids"][-1] = random.randrange(VOCABULARY)
    sample["labels"][-1] = sample["input_ids"][-1]
    return sample


class Rows(Dataset):
    def __init__(self, length, *, noisy=False):
        self.length = length
        self.noisy = noisy

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index >= self.length:
            raise IndexError(index)
        return with_noise(row(index)) if self.noisy else row(index)


class RowStream(IterableDataset):
    """It has no length."""

    def __init__(self, length, *, noisy=False):
        self.length = length
        self.noisy = noisy

    def __iter__(self):
        order = list(range(self.length))
        if self.noisy:
            random.shuffle(order)
        for index in order:
            yield with_noise(row(index)) if self.noisy else row(index)


def new_model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_dropout=0.3,
    )
    return transformers.LlamaForCausalLM(config)


def new_trainer(
    folder, data=None, *, eval_data=None, kind=Trainer, callbacks=(), compute_metrics=None, **settings
):
    """Its `seen` lists the indices of each batch that it trains on."""
    defaults = {
        "use_cpu": True,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.01,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "ddp_find_unused_parameters": False,
    }

    class Recording(kind):
        def training_step(self, model, inputs, *arguments):
            self.seen.append(inputs["input_ids"][:, 0].tolist())
            return super().training_step(model, inputs, *arguments)

    arguments = transformers.TrainingArguments(str(folder), **defaults | settings)
    trainer = Recording(
        new_model(),
        arguments,
        train_dataset=data,
        eval_dataset=eval_data,
        callbacks=list(callbacks),
        compute_metrics=compute_metrics,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.seen = []
    return trainer


def weights_of(trainer):
    return torch.cat([weight.flatten() for weight in trainer.model.parameters()]).view(torch.int32).tolist()


def plain_loss(batches):
    """The mean loss of a row, by a plain loop over these batches of indices."""
    model = new_model().eval()
    total = 0.0
    for indices in batches:
        batch = torch.utils.data.default_collate([row(index) for index in indices])
        total += model(**batch).loss.item() * len(indices)
    return total / sum(map(len, batches))


def model_of(family, **settings):
    """With large weights, so that a token's logits show which others it has attended to."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCABULARY, **sizes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, **settings).eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    return model


def chats():
    """Examples of unequal lengths, with no loss on their first two tokens."""
    draws = random.Random(0)
    texts = [draws.choices(range(VOCABULARY), k=length) for length in (3, 9, 4, 6, 12, 5, 3, 7)]
    return [{"input_ids": tokens, "labels": [-100, -100, *tokens[2:]]} for tokens in texts]


@torch.no_grad()
def loss_one_by_one(model, examples):
    """The mean loss of a labelled token, with each example scored alone."""
    total = 0.0
    count = 0
    for example in examples:
        labels = torch.tensor([example["labels"]])
        labelled = int((labels[:, 1:] != -100).sum())
        total += model(input_ids=torch.tensor([example["input_ids"]]), labels=labels).loss.item() * labelled
        count += labelled
    return total / count
