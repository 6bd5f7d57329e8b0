"""The four examples, run as a user runs them, each give what a plain loop over its own library gives."""

import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

import ray_torchsource as rts
from devtools.loopback import ROOT
from devtools.models import DETR, MINILM, RESNET, WHISPER

# Each batch of two becomes a part, and the job is killed when the first is in the folder.
KILLED_AFTER_A_PART = """if True:
    import os, runpy, signal, sys
    from ray_torchsource._jobs import committing, sizing, writing

    def commit_and_die(self, part, commit=committing.Committer.commit):
        commit(self, part)
        if self._folder.rows:
            os.kill(os.getpid(), signal.SIGKILL)

    writing.PART_BYTES = sizing._SMALL_BATCHES = sizing._SORTED_BATCHES = 1
    sizing.batch_size = lambda *_: 2
    committing.Committer.commit = commit_and_die
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
"""
SENTENCES = [
    "Good morning, how are you today?",
    "Please open the window and close the door.",
    "The train leaves at seven in the evening.",
    "Thank you very much.",
    "We have no more coffee in the kitchen.",
    "This is a story about a small dog who lives in a big house. Every morning he runs down to the river, "
    "where the children are playing. In the afternoon he sleeps under an old tree in the garden. When it "
    "rains, he stays inside and looks out of the window. His best friend is a black cat from the other side "
    "of the street. At night they sit together on the wall, and watch the moon until it is time to go home.",
]


def shipped_photos():
    from matplotlib.cbook import get_sample_data
    from sklearn.datasets import load_sample_images

    paths = [get_sample_data("grace_hopper.jpg", asfileobj=False), *sorted(load_sample_images().filenames)]
    return [Image.open(path) for path in paths]


def classify_photos(folder):
    import timm

    for number, photo in enumerate(shipped_photos()):
        photo.save(folder / f"{number}.jpg")
        photo.transpose(Image.Transpose.FLIP_LEFT_RIGHT).resize((400, 300)).save(folder / f"{number}b.png")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    for path in sorted(folder.iterdir()):
        probability, best = model(prepare(Image.open(path))[None])[0].softmax(0).max(0)
        name = timm.data.ImageNetInfo().index_to_description(int(best))
        # Our decoder and resizing round some pixels otherwise than Pillow's.
        yield {"key": path.name, "name": name, "probability": pytest.approx(float(probability), abs=0.01)}


def transcribe_audio(folder):
    import soundfile
    import soxr
    from transformers import pipeline

    if shutil.which("espeak-ng") is None:
        pytest.skip("needs espeak-ng, which speaks the clips")
    whisper = pipeline("automatic-speech-recognition", WHISPER)
    for number, sentence in enumerate(SENTENCES):
        path = folder / f"{number}.wav"
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "130", "-w", path, sentence], check=True)
        speech, rate = soundfile.read(path, dtype="float32")
        heard = whisper(soxr.resample(speech, rate, 16_000), return_timestamps=True)
        yield {"key": path.name, "pred_text": heard["text"], "pred_chunks": heard["chunks"]}
    assert len(speech) > 30 * rate and "house" in heard["text"]


def embed_documents(folder):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MINILM)
    words = (ROOT / "LICENSE").read_text().split() * 5
    for number, length in enumerate([420, 100, 0, 101, 7, 250]):
        document = words[number * 30 :][:length]
        (folder / f"{number}.txt").write_text(" \r\n".join(document), "utf-8-sig")
        for chunk, start in enumerate(range(0, length, 100)):
            text = " ".join(document[start : start + 100])
            vector = pytest.approx(model.encode(text).tolist(), abs=1e-5)
            yield {"key": f"{number}.txt", "chunk": chunk, "text": text, "predictions": vector}


def detect_in_videos(folder):
    import av
    from transformers import pipeline

    detr = pipeline("object-detection", DETR)
    person, _, flower = (photo.resize((320, 320)) for photo in shipped_photos())
    labels = set()
    for name, photos in {
        "a.mp4": [person, flower],
        "b.mkv": [person.rotate(9)] * 2,
        "c.mp4": [person],
    }.items():
        with av.open(folder / name, "w") as video:
            stream = video.add_stream("libx264", 5, width=320, height=320)
            for frame in range(5 * len(photos)):
                video.mux(stream.encode(av.VideoFrame.from_image(photos[frame // 5])))
            video.mux(stream.encode(None))
        with av.open(folder / name) as video:
            for seconds, frame in enumerate(list(video.decode(video=0))[::5]):
                found = detr(frame.to_image(), threshold=0.9)
                labels.update(thing["label"] for thing in found)
                things = [thing | {"score": pytest.approx(thing["score"], abs=1e-4)} for thing in found]
                yield {"key": name, "seconds": seconds, "predictions": things}
    assert "person" in labels


EXAMPLES = {
    classify_photos: RESNET,
    transcribe_audio: WHISPER,
    embed_documents: MINILM,
    detect_in_videos: DETR,
}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(loop, marks=[pytest.mark.release, pytest.mark.model(model)], id=loop.__name__)
        for loop, model in EXAMPLES.items()
    ],
)
def example(request, tmp_path_factory):
    """Each function above writes its example's inputs, and yields the rows of a plain loop over them."""
    folder = tmp_path_factory.mktemp("inputs")
    with torch.no_grad():
        rows = list(request.param(folder))
    return SimpleNamespace(
        script=ROOT / "examples" / f"{request.param.__name__}.py", folder=folder, rows=rows
    )


def run(example, out, *python_flags, on_ray=False):
    env = os.environ | {"RAY_ADDRESS": "local" if on_ray else ""}
    command = [sys.executable, *python_flags, example.script, example.folder, out]
    return subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def assert_equals_the_loop(example, done, out):
    assert done.returncode == 0, done.stderr
    result = rts.Result.from_folder(out)
    assert result.complete and not result.failed
    assert result.to_pandas()[list(example.rows[0])].to_dict("records") == example.rows


def test_locally(example, tmp_path):
    assert_equals_the_loop(example, run(example, tmp_path), tmp_path)


@pytest.mark.cluster
def test_on_ray(example, tmp_path):
    done = run(example, tmp_path, on_ray=True)
    assert_equals_the_loop(example, done, tmp_path)
    assert "Started a local Ray" in done.stderr and "on this machine alone" not in done.stderr


def test_after_a_kill(example, tmp_path):
    killed = run(example, tmp_path, "-c", KILLED_AFTER_A_PART)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    saved = rts.Result.from_folder(tmp_path)
    assert 0 < saved.rows < len(example.rows) and not saved.complete
    assert_equals_the_loop(example, run(example, tmp_path), tmp_path)
    assert rts.Result.from_folder(tmp_path).new_rows == len(example.rows) - saved.rows


@pytest.mark.parametrize("loop", EXAMPLES)
def test_an_example_has_under_30_lines(loop):
    assert len((ROOT / "examples" / f"{loop.__name__}.py").read_text().splitlines()) < 30
