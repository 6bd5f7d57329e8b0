"""Runs each page's `python` blocks in order, as one script. Blocks fenced as `py` are fragments."""

import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
import tempfile

import pytest

from devtools.loopback import ROOT
from devtools.models import DISTILBERT, FLAN_T5, RESNET

BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDE = ROOT / "docs" / "scoring.md"
# Its libraries keep global state, so it runs in a process of its own.
FRAMEWORKS = ROOT / "docs" / "frameworks.md"
# tests/_loader/test_guide.py runs it.
LOADER = ROOT / "docs" / "loader.md"
# It starts Ray Train and replaces a killed worker, which takes most of a minute.
TRAINING = ROOT / "docs" / "training.md"
# It loads a model that only a release downloads.
RECIPES = ROOT / "docs" / "recipes.md"


def blocks_of(page):
    """The README's first runs as a script of its own, since it needs no Ray."""
    return BLOCK.findall(page.read_text())[page.name == "README.md" :]


def shown_in(page):
    return "".join(re.findall(r"(?ms)^```text\n(.*?)^```", page.read_text()))


@pytest.fixture(autouse=True)
def no_cluster_to_join(monkeypatch):
    """A script without RAY_ADDRESS would join one that `ray start` has made on this machine."""
    with tempfile.TemporaryDirectory(prefix="rts-") as folder:  # A socket's path must be short.
        monkeypatch.setenv("RAY_TMPDIR", folder)
        yield


def printed_by(script, folder):
    """As a user runs it, with no Ray running."""
    (folder / "example.py").write_text(script)
    env = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    command = [sys.executable, "-u", "example.py"]
    done = subprocess.run(
        command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.mark.model(RESNET)
def test_the_readmes_first_example_scores_photos(tmp_path):
    import numpy as np
    import pandas as pd
    import timm
    import torch
    from PIL import Image
    from sklearn.datasets import load_sample_images
    from torchvision.transforms import v2

    for name, path in zip(["temple", "flower"], sorted(load_sample_images().filenames), strict=True):
        (tmp_path / "photos" / name).mkdir(parents=True)
        shutil.copy(path, tmp_path / "photos" / name / "0.jpg")
    assert "2 new" in printed_by(BLOCK.findall(PAGES[0].read_text())[0], tmp_path)
    rows = pd.read_parquet(tmp_path / "scores")
    assert list(rows) == ["key", "predictions", "label", "path"]
    assert list(rows["key"]) == ["flower/0.jpg", "temple/0.jpg"]
    steps = [v2.Resize(256), v2.CenterCrop(224), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    prepare = v2.Compose([*steps, v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])])
    images = torch.stack([prepare(Image.open(tmp_path / "photos" / key)) for key in rows["key"]])
    expected = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()(images).detach()
    np.testing.assert_allclose(np.stack(rows["predictions"]), expected, atol=0.2)


def test_the_scoring_guide_prints_what_it_shows(tmp_path):
    def steady_lines(text):
        text = re.sub(r"; [\d.]+ s\.", "", text.replace(str(tmp_path), "/home/you"))
        return [line for line in text.splitlines() if not line.startswith("Bottleneck: ")]

    shown = shown_in(GUIDE)
    assert steady_lines(printed_by("\n".join(blocks_of(GUIDE)), tmp_path)) == steady_lines(shown)


@pytest.mark.release
@pytest.mark.model(RESNET)
def test_the_script_of_the_guide_to_clusters_gives_the_same_rows_under_each_launcher(tmp_path):
    import numpy as np
    import pandas as pd
    from PIL import Image

    page = (ROOT / "docs" / "clusters.md").read_text()
    (tmp_path / "score.py").write_text(re.findall(r"(?ms)^```py\n(.*?)^```", page)[0])
    (tmp_path / "photos" / "cats").mkdir(parents=True)
    for number in range(12):
        Image.new("RGB", (300, 260), (20 * number, 0, 0)).save(tmp_path / "photos" / "cats" / f"{number}.jpg")
    alone = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}

    def score(out, engine, launcher=(), **variables):
        command = [sys.executable, *launcher, "score.py", "photos", out, engine]
        done = subprocess.run(command, cwd=tmp_path, env=alone | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def predictions(out):
        return np.stack(pd.read_parquet(tmp_path / out).sort_values("key")["predictions"])

    last_line = "All 12 photos are scored.\n"
    assert last_line in page
    assert score("laptop", "auto") == last_line
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]
    assert last_line in score("torchrun", "ranks", torchrun)
    array = {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_COUNT": "2"}
    assert score("array", "ranks", SLURM_ARRAY_TASK_ID="1", **array) == ""
    assert score("array", "ranks", SLURM_ARRAY_TASK_ID="0", **array) == last_line
    for out in "torchrun", "array":
        np.testing.assert_allclose(predictions(out), predictions("laptop"), atol=1e-4)


def assert_prints_what_it_shows(page, printed):
    """Among the lines that the libraries print."""
    shown = shown_in(page).splitlines()
    assert [line for line in printed.splitlines() if line in shown] == shown, printed


def test_the_frameworks_guide_prints_what_it_shows(tmp_path):
    assert shown_in(FRAMEWORKS)
    assert_prints_what_it_shows(FRAMEWORKS, printed_by("\n".join(blocks_of(FRAMEWORKS)), tmp_path))


@pytest.mark.release
@pytest.mark.model(FLAN_T5)
@pytest.mark.model(DISTILBERT)
def test_the_recipes_print_what_they_show_and_a_second_run_adds_nothing(tmp_path):
    for new_rows in [3, 3, 2], [0, 0, 0]:
        printed = printed_by("\n".join(blocks_of(RECIPES)), tmp_path)
        assert_prints_what_it_shows(RECIPES, printed)
        assert list(map(int, re.findall(r"(\d+) new, ", printed))) == new_rows, printed


@pytest.mark.parametrize(
    "page",
    [
        *(
            page
            for page in PAGES
            if page not in (GUIDE, FRAMEWORKS, LOADER, TRAINING, RECIPES) and blocks_of(page)
        ),
        pytest.param(TRAINING, marks=pytest.mark.release),
    ],
    ids=lambda page: page.stem,
)
def test_examples_run(page, cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = io.StringIO()
    namespace = {"__name__": "__main__"}
    with contextlib.redirect_stdout(printed):
        for block in blocks_of(page):
            exec(compile(block, page.name, "exec"), namespace)
    namespace.clear()
    assert_prints_what_it_shows(page, printed.getvalue())


def prose_of(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.stem)
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link
