"""Our Trainer on `Packed` rows: the examples stay apart, or the training is refused."""

import re
import subprocess
import sys
from functools import partial

import pytest
from torch.utils.data import Subset

import ray_torchsource as rts
from devtools.models import DISTILGPT2, GPT2


@pytest.fixture
def tokenizer():
    import transformers

    return transformers.AutoTokenizer.from_pretrained(GPT2, pad_token="<|endoftext|>")


def first_loss(folder, model, data, use_cache=False, **options):
    import transformers

    from ray_torchsource.huggingface import Trainer

    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=1,
        per_device_train_batch_size=len(data),
        use_cache=use_cache,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=data, **options)
    collator = trainer.data_collator
    loss = trainer.train().training_loss
    assert trainer.data_collator is collator
    assert model.training
    return loss


@pytest.mark.model(GPT2)
@pytest.mark.parametrize("way", ["plain", "tokenizer", "collator that adds a mask"])
def test_the_loss_is_that_of_the_examples_one_by_one(tmp_path, tokenizer, way):
    from tests.frameworks.language_model import chats, loss_one_by_one, model_of

    model = model_of("llama")
    expected = loss_one_by_one(model, chats())
    packed = rts.Packed(chats(), 16)
    options = {
        "plain": {},
        "tokenizer": {"processing_class": tokenizer},
        "collator that adds a mask": {"data_collator": partial(tokenizer.pad, return_tensors="pt")},
    }[way]
    loss = first_loss(tmp_path, model, Subset(packed, range(len(packed))), **options)
    assert loss == pytest.approx(expected, 1e-6)


@pytest.mark.parametrize(
    ("family", "use_cache", "message"),
    [
        ("llama", True, "Leave use_cache=False"),
        ("openai-gpt", False, "the model cannot tell packed examples apart"),
        ("bloom", False, "takes no position_ids"),
    ],
)
def test_a_model_that_would_mix_the_examples_is_refused(tmp_path, family, use_cache, message):
    from tests.frameworks.language_model import chats, model_of

    with pytest.raises(ValueError, match=message):
        first_loss(tmp_path, model_of(family), rts.Packed(chats(), 16), use_cache)


@pytest.mark.model(GPT2)
def test_a_collator_that_makes_its_own_labels_is_refused(tmp_path, tokenizer):
    import transformers

    from tests.frameworks.language_model import chats, model_of

    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    with pytest.raises(ValueError, match="DataCollatorForLanguageModeling replaces the labels"):
        first_loss(tmp_path, model_of("llama"), rts.Packed(chats(), 16), data_collator=collator)


@pytest.mark.release
@pytest.mark.model(DISTILGPT2)
def test_the_example_learns_on_two_ranks_and_goes_on_from_its_checkpoint(tmp_path):
    def losses(steps):
        launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        example = ["-m", "examples.fine_tune_packed", f"--folder={tmp_path}", f"--steps={steps}"]
        done = subprocess.run([sys.executable, "-m", *launcher, *example], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return [float(loss) for loss in re.findall(r"'loss': '?([\d.]+)", done.stdout)]

    (first,) = losses(4)
    (fifth,) = losses(5)
    assert fifth < first - 0.3
