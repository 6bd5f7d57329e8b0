"""`python -m benchmarks.audio_sides SIDE MODEL DATA OUT` scores FLAC clips, as sides.py does photos.

A clip's output is the mean of its frames' logits. Padding would change that, since wav2vec2-base takes no
attention mask, so every side scores one clip at a time.
"""

import sys
from pathlib import Path

from benchmarks.sides import gathered, on_every_core, onnx_session, write


def _model(name):
    import torch
    from transformers import AutoModelForCTC

    class MeanLogits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = AutoModelForCTC.from_pretrained(name)

        def forward(self, audio):
            return self.net(audio).logits.mean(1)

    return MeanLogits().eval()


def _clips(root):
    """The longest first, so that the cores end together."""
    return list(map(str, sorted(Path(root).glob("*.flac"), key=lambda path: -path.stat().st_size)))


def _decoded(path):
    import soundfile
    import torch

    return torch.from_numpy(soundfile.read(path, dtype="float32")[0])[None]


def loop(name, root, out):
    import torch

    model = _model(name)
    paths = _clips(root)
    with torch.inference_mode():
        write(out, paths, gathered((model(_decoded(path)) for path in paths), len(paths)))


def expert(name, root, out):
    model = _model(name)
    paths = _clips(root)
    write(out, paths, on_every_core(lambda path: model(_decoded(path)).numpy(), paths))


def onnx(name, root, out):
    paths = _clips(root)
    session = onnx_session(_model(name), {"audio": _decoded(paths[-1])}, varying=[1])

    def score(path):
        return session.run(None, {"audio": _decoded(path).numpy()})[0]

    write(out, paths, on_every_core(score, paths))


def ours(name, root, out):
    import ray_torchsource as rts

    rts.predict(_model(name), rts.AudioFolder(root), out, engine="local")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
