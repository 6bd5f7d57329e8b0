"""The identities of functions, datasets and settings, and the identity as a value."""

import importlib.util
import itertools
import json
import pickle
import sys
import textwrap

import cloudpickle
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset, Dataset, Subset

from ray_torchsource._core.code import assigned_in_a_call
from ray_torchsource._datasets.images.folder import ImageFolder
from ray_torchsource._datasets.parquet.dataset import ParquetDataset
from ray_torchsource._store.identity import Identity, of_dataset, of_function, of_settings

IMPORTS = """
import argparse, collections, dataclasses, functools, heapq, logging, operator, os, pathlib, queue, random
import re, threading, numpy as np, torch
"""


@pytest.fixture
def load(tmp_path):
    """Imports a text as a script, each time from another folder and under another name."""
    numbers = itertools.count()

    def load(text):
        name = f"script_{next(numbers)}"
        path = tmp_path / name / f"{name}.py"
        path.parent.mkdir()
        path.write_text(IMPORTS + textwrap.dedent(text))
        spec = importlib.util.spec_from_file_location(name, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return load


def difference(old, new, **options):
    return of_function("postprocess", old, **options).difference(of_function("postprocess", new, **options))


# Each has a number in the place of @@.
SETTINGS = {
    "constant": "def f(x): return x + @@",
    "default": "def f(x, k=@@): return x + k",
    "keyword default": "def f(x, *, k=@@): return x + k",
    "global": "K = @@\ndef f(x): return [v + K for v in x]",
    "closure": "def make(k): return lambda x: x + k\nf = make(@@)",
    "partial": "f = functools.partial(torch.softmax, dim=@@)",
    "helper": "def g(x): return x + @@\ndef f(x): return g(x)",
    "decorated": "@torch.no_grad()\ndef f(x): return x + @@",
    "dict": "C = {'max_length': @@}\ndef f(x): return x[: C['max_length']]",
    "dict as keywords": "C = {'dim': @@}\ndef f(x): return x.sum(**C)",
    "copied dict": "C = {'k': @@}\ndef f(x):\n c = dict(C)\n c['n'] = 1\n return c",
    "dict beside a filled one": "C = {'k': @@}\ndef g(b, c): b['x'] = c['k']\ndef f(x): g(x, C)",
    "list": "COLUMNS = [0, @@]\ndef f(x): return x[:, COLUMNS]",
    "set": "S = {'a', '@@'}\ndef f(x): return x in S",
    "tensor": "T = torch.tensor([@@])\ndef f(x): return T.add(x)",
    "piece of a tensor": "T = torch.tensor([@@])\ndef f(x):\n h = T[x]\n h[0] = 0\n return h",
    "array": "A = np.array([@@])\ndef f(x): return x + A",
    "module": "M = torch.nn.Softmax(@@)\ndef f(x): return M(x)",
    "module's code": "class M(torch.nn.Module):\n def forward(self, x): return x + @@\nf = M()",
    "namespace": "args = argparse.Namespace(k=@@)\ndef f(x): return x + args.k",
    "pattern": "P = re.compile('@@')\ndef f(x): return P.sub('', x)",
    "itemgetter": "f = operator.itemgetter(@@)",
    "object": "class F:\n def __call__(self, x): return self.k\nf = F()\nf.k = @@",
    "slots": "class F:\n __slots__ = ('k',)\n def __call__(self, x): return self.k\nf = F()\nf.k = @@",
    "class attribute": "class F:\n K = @@\n def __call__(self, x): return self.K\nf = F()",
    "bound method": "class F:\n def g(self, x): return self.k\no = F()\no.k = @@\nf = o.g",
    "helper's method": "class H:\n def g(self, x): return x + @@\nh = H()\ndef f(x): return h.g(x)",
    "property": "class F:\n @property\n def k(self): return @@\n def __call__(self): return self.k\nf = F()",
    "base": "class B:\n def __call__(s): return @@\nclass F(B):\n def __call__(s): super().__call__()\nf=F()",
    "constructor": "class H:\n def __init__(self): self.k = @@\ndef f(x): return H().k",
    "beside a counter": "K = @@\nn = 0\ndef f(x):\n global n\n n += 1\n return K",
}


@pytest.mark.parametrize("text", SETTINGS.values(), ids=SETTINGS)
def test_a_setting_counts_wherever_it_is_kept(load, text):
    first, moved, changed = (load(text.replace("@@", number)).f for number in "112")
    assert difference(first, moved) is None
    assert difference(first, changed).startswith("postprocess (")
    assert difference(first, pickle.loads(cloudpickle.dumps(first))) is None
    assert of_function("postprocess", first).unseen == ()


STATE = {
    "list": "seen = []\ndef f(x): seen.append(x)",
    "item": "calls = [0]\ndef f(x): calls[0] += 1",
    "global": "n = 0\ndef f(x):\n global n\n n += 1\n return n",
    "nonlocal": "def make():\n n = 0\n def f(x):\n  nonlocal n\n  n += 1\n return f\nf = make()",
    "nested": "S = {'a': [1]}\ndef f(x): S['a'].append(x if x else -x)",
    "alias": "S = {'a': [1]}\ndef f(x):\n for v in S.values(): v.append(x)",
    "helper": "seen = [1]\ndef note(x, into): into.append(x)\ndef f(x): note(x, into=seen)",
    "two names": "a = b = [1]\ndef z(x): b.append(x)\ndef f(x): return len(a), z(x)",
    "default": "def f(x, seen=[]): seen.append(x)",
    "partial": "def g(seen, x): seen.append(x)\nf = functools.partial(g, [])",
    "bound append": "f = [].append",
    "heap": "best = [9]\ndef f(x): heapq.heappush(best, x)",
    "tensor": "total = torch.zeros(1)\ndef f(x): total.add_(x)",
    "attribute": "s = argparse.Namespace(n=0)\ndef f(x): s.n += 1",
    "function's attribute": "def f(x): f.n += 1\nf.n = 0",
    "class's attribute": "class F:\n n = 0\n def __call__(self, x): type(self).n += 1\nf = F()",
    "object": "class F:\n n = 0\n def __call__(self, x): self.n += 1\nf = F()",
    "meter": "class M:\n n = 0\n def note(self, x): self.n += x\nm = M()\ndef f(x): m.note(x)",
    "defaultdict": "D = collections.defaultdict(int, a=1)\ndef f(x): return D[x]",
    "generators": "r = random.Random()\ng = np.random.default_rng()\ndef f(x): r.random(), g.random()",
    "tools": "t = logging.getLogger(__name__), threading.Lock(), queue.Queue()\ndef f(x): t[2].put(x)",
    "places": "P = pathlib.Path(__file__)\nD = os.path.dirname(__file__)\ndef f(x): return P, D, __file__",
    "unread": "args = argparse.Namespace(k=1, out=random.random())\ndef f(x): return args.k",
    "unread key": "C = {'k': 1, 'workers': random.random()}\ndef f(x): return C['k']",
}


@pytest.mark.parametrize("text", STATE.values(), ids=STATE)
def test_state_and_places_do_not_count(load, text):
    before = of_function("postprocess", load(text).f)
    called = load(text).f
    called(3)
    after = of_function("postprocess", called)
    assert before.difference(after) is None
    assert before.unseen == after.unseen == ()


@pytest.mark.parametrize("with_model", [False, True])
def test_a_dict_that_a_hook_fills_does_not_count(with_model):
    features = {}
    model = nn.Linear(2, 2)
    model.register_forward_hook(lambda module, inputs, output: features.update(last=output))
    options = {"model": model} if with_model else {}

    def postprocess(output):
        return features["last"]

    before = of_function("postprocess", postprocess, **options)
    model(torch.ones(2))
    assert before.difference(of_function("postprocess", postprocess, **options)) is None


def test_a_dict_of_tensors_counts_where_the_model_does_not_fill_it(load):
    old, new = (load(f"S = {{'mean': torch.tensor({n})}}\ndef f(x): return x - S['mean']").f for n in "12")
    assert difference(old, new, model=nn.Linear(2, 2)) == "postprocess (f)"


DEFAULTS = [
    "if o.th is None: o.th = 0.5",
    "if o.th is None:\n   if x: str(x)\n   o.th = 0.5",
    "if o.th is not None: pass\n  else: o.th = 0.5",
    "if not o.th: o.th = 0.5",
    "if getattr(o, 'th', None) is None: o.th = 0.5",
    "o.th = o.th or 0.5",
    "o.th = 0.5 if o.th is None else o.th",
    "o.th = o.th if o.th is not None else 0.5",
]
# Each has the place of a setting, and a script that assigns it at ## and starts it at @@.
HOLDERS = {
    "self.th": "class F(torch.nn.Module):\n def forward(self, x):\n  ##\n  return x\nf = F()\nf.th = @@",
    "args.th": "args = argparse.Namespace(th=@@)\ndef f(x):\n  ##\n  return args.th",
    "TH": "TH = @@\ndef f(x):\n  global TH\n  ##\n  return TH",
    "C['th']": "C = {'th': @@}\ndef f(x):\n  ##\n  return C['th']",
}


@pytest.mark.parametrize("place", HOLDERS)
@pytest.mark.parametrize("statement", DEFAULTS)
def test_a_setting_that_a_call_only_gives_a_default_counts(load, place, statement):
    if "." in place:
        statement = statement.replace("(o,", f"({place.partition('.')[0]},")
    statement = statement.replace("getattr(o, 'th', None)", place).replace("o.th", place)
    text = HOLDERS[place].replace("##", statement)
    unset, called, default, two, three = (
        load(text.replace("@@", value)).f for value in ["None", "None", "0.5", "2.0", "3.0"]
    )
    called(1)
    assert difference(unset, called) is None
    assert difference(unset, default) is None
    assert difference(unset, two) is not None
    assert difference(two, three) is not None
    assert difference(two, pickle.loads(cloudpickle.dumps(two))) is None


@pytest.mark.parametrize(
    "statement",
    [
        "if self.th is None: self.th = x",
        "if self.th is None: self.th = x if x else 0.5",
        "if self.th is None: self.th = f'{x}'",
        "if x or self.th is None: self.th = 0.5",
        "if self.th is None: pass\n  self.th = 0.5",
        "if self.th is None: self.th = 0\n  self.th += 1",
        "if self.th: self.th = 0.5",
        "if not hasattr(self, 'other'): self.other = self.th = 0.5",
    ],
)
@pytest.mark.parametrize("start", ["None", "2.0"])
def test_an_assignment_that_is_more_than_a_default_makes_state(load, statement, start):
    f = load(HOLDERS["self.th"].replace("##", statement).replace("@@", start)).f
    before = of_function("postprocess", f)
    f(7)
    assert before.difference(of_function("postprocess", f)) is None


DICT_HOLDERS = [
    "cfg = @@\ndef f(x):\n  ##\n  return cfg['th']",
    "def f(x, cfg=@@):\n  ##\n  return cfg['th']",
    "def g(cfg, x):\n  ##\nC = @@\ndef f(x): return g(C, x), C['th']",
    "def g(cfg, x):\n  ##\nf = functools.partial(g, @@)",
    "class F(torch.nn.Module):\n def forward(self, x):\n  cfg = self.cfg\n  ##\nf = F()\nf.cfg = @@",
]


@pytest.mark.parametrize("holder", DICT_HOLDERS)
@pytest.mark.parametrize(
    "statement",
    [
        "cfg.setdefault('scale', 1)",
        "cfg.setdefault('sizes', []).append(x)",
        "cfg['last'] = x",
        "cfg['calls'] += 1",
        "cfg['seen'].append(x)",
        "cfg.update(calls=x)",
        "cfg.pop('calls')",
    ],
)
def test_filling_one_key_leaves_out_only_that_key(load, holder, statement):
    text = holder.replace("##", statement)
    first, called, changed = (
        load(text.replace("@@", f"{{'th': {th}, 'calls': 0, 'seen': [1]}}")).f for th in "112"
    )
    called(7)
    assert difference(first, called) is None
    assert difference(first, pickle.loads(cloudpickle.dumps(called))) is None
    assert difference(first, changed) is not None


def test_a_key_that_is_set_to_other_than_its_default_counts(load):
    text = "cfg = dict({})\ndef f(x): return cfg.setdefault('scale', 1)"
    absent, one, two = (load(text.format(items)).f for items in ["", "scale=1", "scale=2"])
    assert difference(absent, one) is None
    assert difference(one, two) is not None


@pytest.mark.parametrize(
    "statement",
    [
        "cfg[x] = 1",
        "cfg[f'{x}b'] = 1",
        "cfg['a' if x else 'b'] = 1",
        "cfg[x]['n'] = 1",
        "for inner in cfg.values(): inner['n'] = 1",
        "(cfg['a'] if x else cfg['b'])['n'] = 1",
        "if x: inner = cfg['a']\n  else: inner = cfg['b']\n  inner['n'] = 1",
    ],
)
def test_a_dict_that_is_filled_under_unknown_keys_is_state(load, statement):
    f = load(f"cfg = dict(a=dict(n=0), b=dict(n=0))\ndef f(x):\n  {statement}\n  return len(cfg)").f
    before = of_function("postprocess", f)
    f("a")
    assert before.difference(of_function("postprocess", f)) is None


def test_comments_docstrings_and_layout_do_not_count(load):
    plain = load("def f(x):\n  if x: return g(x, 'a')\n  for v in x: pass")
    edited = load('''
        # A comment.
        def f(x: int) -> int:
            """A docstring."""
            if x:
                return g(
                    x,  # Another.
                    "a",
                )
            for v in x:
                pass
    ''')
    assert difference(plain.f, edited.f) is None


def test_a_cached_helper_counts_by_its_code(load):
    text = "@functools.lru_cache\ndef g(): return {}\ndef f(x): return x + g()"
    first, called, changed = (load(text.format(number)).f for number in "112")
    called(1)
    assert difference(first, called) is None
    assert difference(first, changed) is not None


def test_lambdas_on_one_line_are_told_apart(load):
    functions = load("fs = [lambda x: x + 1, lambda x: x - 1, lambda x: x + 1.0, lambda x: x + 1]").fs
    assert [difference(functions[0], other) is None for other in functions] == [True, False, False, True]


def test_a_file_that_was_edited_since_its_import_is_not_believed(load):
    old, new = load("def f(x): return x + 1"), load("def f(x): return x + 22")
    with open(old.__file__, "w") as file, open(new.__file__) as source:
        file.write(source.read())
    assert difference(old.f, new.f) == "postprocess (f)"
    assert difference(old.f, load("def f(x): return x + 1").f) is None


def test_a_function_without_source_agrees_with_the_same_in_a_file(load):
    text = "def f(x): return torch.relu(x) + 1"
    namespace = {"torch": torch}
    exec(text, namespace)
    assert difference(namespace["f"], load(text).f) is None
    assert difference(namespace["f"], load(text + "1").f) is not None


def test_another_pythons_bytecode_is_accepted_by_the_source(load):
    identity = of_function("postprocess", load("def f(x): return x + 1").f)
    record = identity.to_json()
    record["parts"][0]["by_bytecode"] = "of another version"
    assert Identity.from_json(record).difference(identity) is None


def test_a_helper_in_another_of_the_users_modules_counts(load):
    scripts = [load("def f(x): return helpers.g(x)") for _ in range(3)]
    for script, text in zip(scripts, ["x + 1", "x + 1\nUNUSED = 1", "x + 2"], strict=True):
        script.helpers = load(f"def g(x): return {text}")
    assert difference(scripts[0].f, scripts[1].f) is None
    assert difference(scripts[0].f, scripts[2].f) is not None


def test_a_collator_counts_by_its_settings_and_not_by_what_a_call_sets():
    from transformers import BertTokenizer, DataCollatorWithPadding

    def collator(max_length, words=("a", "b"), **options):
        vocabulary = {
            word: n for n, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])
        }
        return DataCollatorWithPadding(BertTokenizer(vocab=vocabulary, **options), max_length=max_length)

    used = collator(128, name_or_path="elsewhere")
    used.tokenizer(["a b", "a"], padding=True, truncation=True, max_length=3)
    assert difference(collator(128), used) is None
    assert of_function("collate_fn", used).unseen == ()
    assert difference(used, collator(512)) == "postprocess (DataCollatorWithPadding)"
    assert difference(used, collator(128, words="abc")) is not None
    assert difference(used, collator(128, do_lower_case=False)) is not None


def test_what_cannot_be_looked_into_is_named(load):
    script = load("import sqlite3\ndb = sqlite3.connect(':memory:')\ndef f(x): return db.execute(x)")
    assert of_function("postprocess", script.f).unseen == ("postprocess's db (Connection)",)
    assert of_function("postprocess", script.db).unseen == ("postprocess (Connection)",)
    script.db.close()


def test_a_long_chain_of_objects_is_cut_and_named():
    chain = None
    for _ in range(sys.getrecursionlimit()):
        chain = [chain]
    assert of_function("postprocess", lambda: chain).unseen


class Photos(Dataset):
    def __init__(self, items, transform=None):
        self.items = items
        self.transform = transform

    def __len__(self):
        return len(self.items)


def test_a_dataset_counts_by_its_transforms_alone():
    from torchvision.transforms import Compose, Resize, v2

    def photos(side, items=(1, 2)):
        return Photos(items, Compose([Resize(side), v2.RandomCrop(8), v2.ToDtype(torch.float32, scale=True)]))

    first = of_dataset(photos(256))
    grown = ConcatDataset([Subset(photos(256), [0]), photos(256, items=[3])])
    grown.datasets[1].transform(torch.zeros(3, 9, 9))
    assert first.difference(of_dataset(grown)) is None
    assert first.unseen == ()
    assert first.difference(of_dataset(photos(224))) == "the dataset's transform"
    assert first.difference(of_dataset(ConcatDataset([photos(256), photos(224)]))) is not None
    assert of_dataset([1]).difference(of_dataset(Photos([2]))) is None


def test_our_datasets_count_by_their_settings_and_not_by_their_place(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        Image.new("RGB", (8, 8)).save(tmp_path / name / f"{name}.png")
    first = of_dataset(ImageFolder(tmp_path / "a", resize=4))
    assert first.difference(of_dataset(ImageFolder(tmp_path / "b", resize=4))) is None
    assert first.difference(of_dataset(ImageFolder(tmp_path / "a", resize=6))) == "the dataset's resize"
    pq.write_table(pa.table({"x": [1]}), path := tmp_path / "rows.parquet")
    old, new = (of_dataset(ParquetDataset(path, transform=f)) for f in (np.negative, np.positive))
    assert old.difference(new) == "the dataset's transform"


def test_a_hugging_face_datasets_transform_counts():
    import datasets

    def identity(rows, k):
        return of_dataset(
            datasets.Dataset.from_dict({"x": rows}).with_transform(lambda batch: batch["x"] * k)
        )

    assert identity([1], 2).difference(identity([2, 3], 2)) is None
    assert identity([1], 2).difference(identity([1], 3)) == "the dataset's transform"


def test_settings_are_named_by_their_keyword():
    first = of_settings(keep=["a"], autocast=None)
    assert first.difference(of_settings(autocast=None, keep=("a",))) is None
    assert first.difference(of_settings(keep=["b"], autocast=None)) == "keep"
    assert first.difference(of_settings(keep=["a"], autocast=torch.float16)) == "autocast"
    assert first.difference(of_settings(keep=["a"])) == "autocast"
    assert Identity().difference(first) == "keep"


def test_an_identity_survives_json_and_pickle():
    identity = of_function("collate_fn", None) | of_function("postprocess", np.mean) | Identity(unseen=("x",))
    assert Identity.from_json(json.loads(json.dumps(identity.to_json()))) == identity
    assert pickle.loads(pickle.dumps(identity)) == identity
    assert identity.difference(identity | of_function("postprocess", None)) == "postprocess (mean)"


def test_the_attributes_that_a_call_assigns_are_found():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = 2

        @torch.no_grad()
        def forward(self, x):
            self.calls += 1
            self.eval()
            return self.remember(x)

        def remember(self, x):
            self.child.last = x
            self.register_buffer("table", x)

        def reset(self):
            self.unrelated = 0

    assert assigned_in_a_call(Net) == {"calls", "last", "table"}
    assert assigned_in_a_call(nn.Linear) == frozenset()
