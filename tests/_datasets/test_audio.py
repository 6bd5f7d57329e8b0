import io
import sys
from functools import cache, partial

import numpy as np
import pytest
import soundfile
import soxr
import torch

import ray_torchsource as rts
from ray_torchsource._datasets.media import sound
from ray_torchsource._store.identity import of_dataset
from tests._datasets.media import audio, tones
from tests._datasets.test_images import write


def by_libsndfile(kind, subtype=None):
    soundfile.write(file := io.BytesIO(), tones(16_000).T, 16_000, subtype, format=kind)
    return file.getvalue()


# These state their exact length.
EXACT = {
    "a.wav": partial(audio, "wav", "pcm_s16le"),
    "float.WAV": partial(by_libsndfile, "WAV", "FLOAT"),
    "rf64.wav": partial(by_libsndfile, "RF64"),
    "a.aiff": partial(audio, "aiff", "pcm_s24be"),
    "a.au": partial(by_libsndfile, "AU"),
    "a.sph": partial(by_libsndfile, "NIST"),
    "a.flac": partial(audio, "flac", "flac"),
    "a.mp3": partial(audio, "mp3", "libmp3lame"),
    "variable.mp3": partial(by_libsndfile, "MP3"),
    "a.ogg": partial(by_libsndfile, "OGG"),
    "a.opus": partial(audio, "ogg", "libopus"),
    "a.m4a": partial(audio, "ipod", "aac"),
    "lossless.m4a": partial(audio, "ipod", "alac"),
    "a.webm": partial(audio, "webm", "libopus"),
    "live.webm": partial(audio, "webm", "libopus", piped=True),
    "piped.flac": partial(audio, "flac", "flac", piped=True),
}
PADDED = {
    "bare.mp3": partial(audio, "mp3", "libmp3lame", write_xing="0"),
    "a.aac": partial(audio, "adts", "aac"),
    "a.wma": partial(audio, "asf", "wmav2"),
    "fragments.m4a": partial(audio, "mp4", "aac", movflags="empty_moov+skip_trailer", frag_duration="200000"),
}


@cache
def content_of(name):
    return (EXACT | PADDED)[name]()


def decoded(content, rate=16_000):
    return sound.decode_audio(content, rate, mono=False)[0]


@pytest.mark.parametrize("name", EXACT)
def test_each_format_gives_the_sound_that_was_written(name, tmp_path):
    write(tmp_path, {f"tones/{name}": content_of(name)})
    (stereo,) = rts.AudioFolder(tmp_path, sample_rate=16_000, mono=False)
    assert stereo | {"audio": None} == {
        "audio": None,
        "sample_rate": 16_000,
        "label": 0,
        "path": f"tones/{name}",
    }
    assert (stereo["audio"].shape, stereo["audio"].dtype) == ((2, 16_000), torch.float32)
    assert np.abs(stereo["audio"].numpy() - tones(16_000)).mean() < 0.02
    (mono,) = rts.AudioFolder(tmp_path, sample_rate=16_000)
    torch.testing.assert_close(mono["audio"], stereo["audio"].mean(0))


@pytest.mark.parametrize("name", PADDED)
def test_a_format_without_an_exact_length_keeps_its_padding(name):
    assert 15_000 < decoded(content_of(name)).shape[1] < 19_000


def test_it_equals_soundfile_and_soxr(tmp_path):
    write(tmp_path, {"a.flac": audio("flac", "flac", 44_100, seconds=7)})
    samples, rate = soundfile.read(tmp_path / "a.flac", dtype="float32")
    (plain,) = rts.AudioFolder(tmp_path, transform=torch.neg)
    assert plain["sample_rate"] == rate and np.array_equal(plain["audio"], -samples.mean(1))
    (resampled,) = rts.AudioFolder(tmp_path, sample_rate=16_000)
    assert np.array_equal(resampled["audio"], soxr.resample(samples.mean(1), rate, 16_000))


@pytest.mark.parametrize("name", EXACT | PADDED)
def test_a_cut_off_file_is_never_a_shorter_clip(name):
    content = content_of(name)
    whole = decoded(content)
    for length in [0, 30, *range(101, len(content), len(content) // 13), len(content) - 9]:
        try:
            samples = decoded(content[:length])
        except OSError:
            continue
        assert np.array_equal(samples, whole), length  # Only tags or an index were lost.


def test_a_file_that_is_cut_between_two_frames_is_refused_by_its_header():
    for name, start in ("a.flac", b"\xff\xf8"), ("a.ogg", b"OggS"), ("a.mp3", b"\xff\xf3"):
        content = content_of(name)
        ends = [at for at in range(len(content) * 4 // 5) if content.startswith(start, at)]
        with pytest.raises(OSError, match="cut off"):
            decoded(content[: ends[-1]])


def test_whole_files_with_odd_headers_tags_or_several_parts_give_all_their_sound():
    wav = content_of("a.wav")
    mp3 = content_of("bare.mp3")
    assert np.array_equal(decoded(audio("wav", "pcm_s16le", piped=True)), decoded(wav))
    assert np.array_equal(decoded(wav[:4] + len(wav).to_bytes(4, "little") + wav[8:]), decoded(wav))
    for name in "a.mp3", "bare.mp3", "a.ogg", "a.flac", "a.m4a":
        assert np.array_equal(decoded(content_of(name) + b"TAG" + bytes(125)), decoded(content_of(name))), (
            name
        )
    assert decoded(mp3 + mp3).shape[1] == 2 * decoded(mp3).shape[1]
    assert decoded(content_of("a.mp3") * 2).shape[1] >= 32_000
    assert decoded(content_of("a.ogg") + by_libsndfile("OGG")).shape[1] >= 32_000


def test_a_job_names_its_bad_files(tmp_path, monkeypatch):
    monkeypatch.setattr(sound, "MOST_VALUES", 20_000)
    wav = content_of("a.wav")
    files = {"good.wav": wav, "half.wav": wav[:9000], "long.wav": audio("wav", "pcm_u8", seconds=2)}
    write(tmp_path / "in", files | {"text.mp3": b"<html>Not found</html>" * 9})
    result = rts.export(rts.AudioFolder(tmp_path / "in"), tmp_path / "out", max_errors=3, engine="local")
    assert result.rows == 1
    assert "half.wav could not be decoded: it is cut off (it has 9,000 bytes" in result.failed["half.wav"]
    assert "past the limit of 20,000 samples" in result.failed["long.wav"]
    assert "format that is not read" in result.failed["text.mp3"]


def test_its_settings_are_part_of_the_identity(tmp_path):
    write(tmp_path, {"a.wav": b""})
    first = of_dataset(rts.AudioFolder(tmp_path))
    for name, value in {"sample_rate": 8000, "mono": False, "transform": torch.neg}.items():
        assert (
            first.difference(of_dataset(rts.AudioFolder(tmp_path, **{name: value})))
            == f"the dataset's {name}"
        )


@pytest.mark.parametrize(
    ("name", "module", "extra"), [("AudioFolder", "soxr", "audio"), ("VideoFolder", "av", "video")]
)
def test_a_missing_decoder_names_its_extra(name, module, extra, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install '\.\[{extra}\]'"):
        getattr(rts, name)(tmp_path)
