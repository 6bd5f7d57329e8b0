"""Tiny models of other libraries, with random weights."""

import torch

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]


def texts(count):
    """Of 1 to 23 words, in no order of length."""
    return [" ".join(WORDS[5 + (n + i * i) % 8] for i in range(1 + n * 7 % 23)) for n in range(count)]


def onnx_model(graph):
    """From a graph in ONNX's own text form."""
    import onnx.parser

    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> net {graph}')


def tokenizer():
    from transformers import BertTokenizer

    return BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)}, model_max_length=64)


def bert(head="BertModel", **settings):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=len(WORDS), **{"initializer_range": 0.5} | sizes | settings)
    torch.manual_seed(0)
    return getattr(transformers, head)(config).eval()


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = T5Config(vocab_size=len(WORDS), decoder_start_token_id=0, initializer_factor=5.0, **sizes)
    torch.manual_seed(0)
    return T5ForConditionalGeneration(config).eval()


def saved(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)
