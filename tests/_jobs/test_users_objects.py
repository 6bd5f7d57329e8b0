"""The model and the dataset are the user's: they behave as in a plain loop, and stay as they were."""

import copy
import os
import socket
import socketserver
import sqlite3
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.data import DataLoader, TensorDataset

from tests._jobs.data import Logged, Numbers, column, linear, predict

IMAGES = torch.rand(21, 3, 12, 12, generator=torch.Generator().manual_seed(0))


def outputs(result):
    return torch.tensor(list(column(result).values()))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)

    def forward(self, x):
        out = self.conv(x)
        out += x
        return self.norm(out)


def network():
    torch.manual_seed(0)
    stem = [nn.Sequential(nn.Conv2d(c, 4, 3), nn.ReLU(inplace=True), nn.BatchNorm2d(4)) for c in (3, 4, 4, 4)]
    model = nn.Sequential(nn.Sequential(*stem), Residual(), nn.Dropout(), nn.Flatten(), nn.Linear(64, 5))
    for _ in range(30):
        model(IMAGES)
    return model


def changed(change):
    model = network()
    change(model[0][0][0])
    return model


def exported():
    rows = torch.export.Dim("rows")
    return torch.export.export(network().eval(), (IMAGES,), dynamic_shapes=({0: rows},)).module()


MODELS = {
    "plain": network,
    "pruned": lambda: changed(lambda conv: prune.l1_unstructured(conv, "weight", 0.5)),
    "weight_norm": lambda: changed(nn.utils.weight_norm),
    "spectral_norm": lambda: changed(nn.utils.spectral_norm),
    "parametrised": lambda: changed(parametrizations.weight_norm),
    "exported": exported,
    "frozen": lambda: torch.jit.freeze(torch.jit.script(network().eval())),
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.usefixtures("no_workers")
def test_each_kind_of_module_gives_the_loops_values_and_stays_as_it_was(name, engine, tmp_path):
    model, twin = MODELS[name](), MODELS[name]()
    state = copy.deepcopy(model.state_dict())
    modes = [getattr(layer, "training", None) for layer in model.modules()]
    with torch.no_grad():
        expected = (twin if name in ("exported", "frozen") else twin.eval())(IMAGES)
    result = predict(model, TensorDataset(IMAGES[:14]), tmp_path / "out", batch_size=7, engine=engine)
    result = predict(model, TensorDataset(IMAGES), tmp_path / "out", batch_size=7)
    torch.testing.assert_close(outputs(result), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0, check_stride=True)
    assert (result.new_rows, modes) == (7, [getattr(layer, "training", None) for layer in model.modules()])


def test_a_model_that_caches_a_tensor_can_be_trained_afterwards_and_keeps_its_identity(tmp_path):
    class Caching(nn.Linear):
        scale = None

        def forward(self, x):
            if self.scale is None:
                self.scale = torch.ones(1) * 2
            return super().forward(x) * self.scale

    model = Caching(2, 1)
    predict(model, Numbers(9), tmp_path / "out")
    assert predict(model, Numbers(12), tmp_path / "out").new_rows == 3
    model(torch.ones(1, 2)).sum().backward()
    assert model.weight.grad.tolist() == [[2, 2]]


def test_a_layer_that_merges_its_weights_in_eval_mode_is_given_back_unmerged():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data += self.training - mode
            return super().train(mode)

    (model := nn.Sequential(Merging(2, 1, bias=False)))[0].weight.data.zero_()
    assert column(predict(model, Numbers(2))) == {0: [0], 1: [2]}
    assert model[0].training and not model[0].weight.any()


def test_hooks_and_state_see_each_batch_once_as_in_the_loop(tmp_path):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.rows = network(), 0

        def forward(self, x):
            self.rows += len(x)
            return self.net(x)

    model, features = Counting(), {}
    model.net[0][1].register_forward_hook(lambda layer, _, output: features.update(latest=output))
    options = {"batch_size": 7, "postprocess": lambda *_: features["latest"].mean((2, 3))}
    result = predict(model, TensorDataset(IMAGES), tmp_path / "out", **options)
    assert model.rows == 21
    torch.testing.assert_close(outputs(result), model.eval().net[0][:2](IMAGES).mean((2, 3)))
    assert predict(model, TensorDataset(IMAGES), tmp_path / "out", **options).new_rows == 0


@pytest.mark.release_on_ray
def test_a_lightning_modules_predict_step_gives_what_its_trainer_does(engine):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 3)

        def setup(self, stage):
            self.temperature = {"predict": 2}[stage]

        def on_predict_start(self):
            assert self.trainer.predicting

        def forward(self, x):
            return self.layer(x) / self.temperature

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] / 50, batch[1]

        def predict_step(self, batch, batch_idx):
            x, label = batch
            return self(x).softmax(1) + label[:, None] + batch_idx

    model = Classifier()
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    expected = torch.cat(trainer.predict(copy.deepcopy(model), DataLoader(Numbers(), 8)))
    torch.testing.assert_close(outputs(predict(model, Numbers(), batch_size=8, engine=engine)), expected)


def test_jobs_in_several_threads_give_the_loops_values_also_with_one_model(tmp_path):
    shared, expected = network(), network().eval()(IMAGES).detach()

    def score(number):
        model = shared if number % 2 else network
        data = TensorDataset(IMAGES)
        return outputs(predict(model, data, tmp_path / str(number), batch_size=3, num_workers=number % 3))

    draws, threads = torch.get_rng_state(), torch.get_num_threads()
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(score, range(30)):
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert all(layer.training for layer in shared.modules())
    assert torch.equal(draws, torch.get_rng_state()) and torch.get_num_threads() == threads


class Writing(Logged):
    def __call__(self, output, batch):
        for x in batch[0]:
            self.note(int(x[0]))
        return output


def test_postprocess_sees_each_row_once_and_none_in_a_run_that_is_refused(engine, tmp_path):
    (writing := Writing()).log = tmp_path / "log"
    predict(linear(), Numbers(45), tmp_path / "out", postprocess=writing, engine=engine)
    assert sorted(map(int, writing.fetched())) == list(range(45))
    data = Numbers(50, log=tmp_path / "log")
    with pytest.raises(ValueError, match="the model's weights"):
        predict(linear((2.0, 2.0)), data, tmp_path / "out", postprocess=writing, engine=engine)
    assert writing.fetched() == []


class Calls(Logged, nn.Module):
    def forward(self, x):
        self.note(len(x))
        return x


def test_the_model_is_called_once_for_each_batch_and_a_rerun_adds_one(engine, tmp_path):
    (model := Calls()).log = tmp_path / "log"
    predict(model, Numbers(12), tmp_path / "out", batch_size=4, engine=engine)
    assert model.fetched() == ["4"] * 3
    predict(model, Numbers(13), tmp_path / "out", batch_size=4, engine=engine)
    assert model.fetched() == ["4", "1"]


class Opened:
    """It opens its file once, and then seeks and reads."""

    def __init__(self, kind, folder, length):
        self.kind, self.length = kind, length
        rows = np.arange(length, dtype=np.float32).repeat(2).reshape(-1, 2)
        if kind == "zip":
            with zipfile.ZipFile(folder / "rows.zip", "w") as archive:
                for n, row in enumerate(rows):
                    archive.writestr(str(n), row.tobytes())
            self.file = zipfile.ZipFile(folder / "rows.zip")
        elif kind == "sqlite":
            self.file = sqlite3.connect(folder / "rows.db")
            self.file.execute("create table rows (n integer primary key, x)")
            self.file.executemany("insert into rows values (?, ?)", enumerate(map(np.ndarray.tobytes, rows)))
            self.file.commit()
        else:
            rows.tofile(folder / "rows.bin")
            self.file = (folder / "rows.bin").open(kind, buffering=0 if kind == "rb" else -1)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.kind == "zip":
            content = self.file.read(str(index))
        elif self.kind == "sqlite":
            (content,) = self.file.execute("select x from rows where n = ?", (index,)).fetchone()
        else:
            self.file.seek(8 * index)
            os.sched_yield()
            content = self.file.read(8)
        return torch.frombuffer(bytearray(content), dtype=torch.float32)


@pytest.mark.parametrize("kind", ["rb", "r+b", "zip", "sqlite"])
def test_a_dataset_that_opens_its_file_once_gives_the_rows_of_one_process(kind, engine, tmp_path):
    data = Opened(kind, tmp_path, 8000)
    result = predict(linear(), data, engine=engine, num_workers=3, batch_size=16)
    assert column(result) == {n: [3.0 * n] for n in range(8000)}
    assert data[5].tolist() == [5, 5]
    data.file.close()


class Asking(Numbers):
    """It asks for each sample through one pair of streams."""

    def __init__(self, questions, answers):
        super().__init__(600)
        self.questions, self.answers = questions, answers

    def __getitem__(self, index):
        self.questions.write(b"%d\n" % index)
        self.questions.flush()
        return torch.full((2,), float(self.answers.readline()))


def test_a_dataset_that_holds_a_connection_is_fetched_where_that_works(caplog):
    class Echo(socketserver.StreamRequestHandler):
        def handle(self):
            for line in self.rfile:
                self.wfile.write(line)

    with socketserver.TCPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with (
            socket.create_connection(server.server_address) as connection,
            connection.makefile("rwb") as file,
        ):
            result = predict(linear(), Asking(file, file), num_workers=2, batch_size=4)
    assert column(result) == {n: [3.0 * n] for n in range(600)} and "without workers" in caplog.text


def test_a_dataset_that_talks_to_a_program_is_fetched_without_workers():
    script = "import sys\nfor line in sys.stdin: print(line, end='', flush=True)"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as echo:
        (data := Asking(echo.stdin, echo.stdout)).program = echo
        result = predict(linear(), data, num_workers=2, batch_size=4)
    assert column(result) == {n: [3.0 * n] for n in range(600)}


def test_without_workers_the_users_generators_and_the_datasets_own_stay_as_they_were():
    class Drawing(Numbers):
        def __getitem__(self, index):
            return torch.rand(2) + self.own.random()

    (data := Drawing()).own = np.random.default_rng(0)
    draws = torch.get_rng_state()
    model = linear()
    torch.set_rng_state(draws)
    assert column(predict(model, data, num_workers=0)) == column(predict(model, data, num_workers=2))
    assert (
        torch.equal(draws, torch.get_rng_state()) and data.own.random() == np.random.default_rng(0).random()
    )
