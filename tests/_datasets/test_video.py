import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import cache, partial

import av
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import fs
from torch.utils.data import DataLoader
from torchvision import transforms

import ray_torchsource as rts
from ray_torchsource._core.fingerprint import fingerprint
from ray_torchsource._datasets.media import sampling
from ray_torchsource._store.digests import digests_of_samples
from ray_torchsource._store.identity import of_dataset
from tests._datasets.media import audio, video
from tests._datasets.test_images import distance, write

H264 = "keyint=20:scenecut=0:bframes=3:b-adapt=0"
HEVC = "log-level=none:pools=none:frame-threads=1:keyint=20"
VIDEOS = {
    "a.mp4": partial(video, x264_params=H264),
    "open-gop.mp4": partial(video, x264_params=f"{H264}:open-gop=1"),
    "refreshed.mp4": partial(video, x264_params="keyint=10:intra-refresh=1"),
    "interlaced.mp4": partial(video, x264_params=f"{H264}:interlaced=1"),
    "edited.mov": partial(video, "mov", times=range(-7, 68), x264_params=H264),
    "uneven.mp4": partial(video, times=[*range(20), *range(61, 160, 3)], x264_params=H264),
    "ntsc.mp4": partial(video, rate=Fraction(30_000, 1001), x264_params=H264),
    "fragments.mp4": partial(video, muxing={"movflags": "frag_keyframe+empty_moov"}, x264_params=H264),
    "a.mkv": partial(video, "matroska", x264_params=H264),
    "a.ts": partial(video, "mpegts", x264_params=H264),
    "a.flv": partial(video, "flv", x264_params=H264),
    "hevc.mp4": partial(video, "mp4", "libx265", x265_params=HEVC, preset="ultrafast"),
    "closed-hevc.mkv": partial(
        video, "matroska", "libx265", x265_params=f"{HEVC}:open-gop=0", preset="ultrafast"
    ),
    "a.webm": partial(video, "webm", "libvpx-vp9", g="20", cpu_used="8"),
    "live.webm": partial(video, "webm", "libvpx", piped=True, g="20", cpu_used="8"),
    "av1.mp4": partial(video, "mp4", "libsvtav1", g="20", preset="12"),
    "a.avi": partial(video, "avi", "mpeg4"),
    "a.wmv": partial(video, "asf", "wmv2"),
}


@cache
def content_of(name):
    return VIDEOS[name]()


@cache
def every_frame(content):
    with av.open(io.BytesIO(content)) as container:
        frames = list(container.decode(video=0))
    times = [frame.pts * frame.time_base for frame in frames]
    return [
        (time - times[0], frame.to_ndarray(format="rgb24")) for time, frame in zip(times, frames, strict=True)
    ]


def by_a_plain_loop(content, fps):
    firsts = {}
    for seconds, pixels in every_frame(content):
        firsts.setdefault(int(seconds * Fraction(str(fps))), (seconds, pixels))
    return list(firsts.values())


def sampled(content, fps):
    frames = sampling.sampled_frames(io.BytesIO(content), fps)
    return [(seconds, frame.to_ndarray(format="rgb24")) for frame, seconds in frames]


def assert_same(frames, expected):
    assert [seconds for seconds, _ in frames] == [seconds for seconds, _ in expected]
    assert np.array_equal([pixels for _, pixels in frames], [pixels for _, pixels in expected])


@pytest.mark.parametrize("name", VIDEOS)
def test_each_kind_of_video_gives_a_plain_loops_frames(name):
    content = content_of(name)
    assert_same(sampled(content, None), every_frame(content))
    for fps in 0.4, 1, 2.5, 10, 100:
        assert_same(sampled(content, fps), by_a_plain_loop(content, fps))


@settings(max_examples=20)
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=80),
    st.sampled_from([0.3, 1, 3, 7.5]),
    st.integers(1, 40),
    st.integers(0, 16),
    st.integers(0, 1),
)
def test_any_times_and_pattern_of_frames_gives_a_plain_loops_frames(steps, fps, keyint, bframes, is_open):
    parameters = f"keyint={keyint}:scenecut=0:bframes={bframes}:b-adapt=0:open-gop={is_open}"
    content = video(times=np.cumsum(steps).tolist(), x264_params=parameters, preset="veryfast")
    assert_same(sampled(content, fps), by_a_plain_loop(content, fps))


@pytest.mark.parametrize(
    "name", ["a.mp4", "edited.mov", "a.mkv", "a.ts", "closed-hevc.mkv", "a.webm", "av1.mp4"]
)
def test_only_the_packets_that_the_wanted_frames_need_are_decoded(name, monkeypatch):
    packets = []
    decode = sampling._decoded
    monkeypatch.setattr(sampling, "_decoded", lambda *both: packets.append(both[1]) or decode(*both))
    assert len(sampled(content_of(name), 1)) == 3
    assert len(packets) < 36  # Of 75.


def test_a_videos_own_rate_gives_every_frame_though_its_times_are_rounded():
    assert len(sampled(video("matroska", rate=30), 30)) == 75


def test_times_are_right_where_a_file_states_them_out_of_order_or_starts_them_anew():
    for content, count in (video("avi", x264_params=H264), 75), (content_of("a.ts") * 2, 150):
        frames = sampled(content, None)
        assert [seconds for seconds, _ in frames] == [Fraction(n, 25) for n in range(count)]
        assert_same(sampled(content, 1), frames[::25])


@pytest.mark.parametrize("name", VIDEOS)
def test_a_cut_off_file_is_never_a_shorter_clip(name):
    content = content_of(name)
    for length in [0, 30, *range(101, len(content), len(content) // 13), len(content) - 9]:
        try:
            frames = sampled(content[:length], 25)
        except OSError:
            continue
        assert_same(frames, sampled(content, 25))  # Only an index was lost.


@pytest.mark.parametrize("name", ["a.mp4", "fragments.mp4", "a.mkv", "live.webm", "a.flv", "a.ts", "a.avi"])
def test_a_download_that_stopped_in_a_file_of_full_size_is_refused(name):
    content = content_of(name)
    with pytest.raises(OSError, match=r"cut off|damaged"):
        sampled(content[: len(content) // 2].ljust(len(content), b"\0"), 1)


def test_zeros_of_any_length_are_not_taken_for_the_tags_of_an_flv_file():
    content = content_of("a.flv")
    for more in range(15):  # An empty tag has 15 bytes.
        with pytest.raises(OSError, match="cut off"):
            sampled(content[: len(content) // 2].ljust(len(content) + more, b"\0"), 1)


def test_a_sample_is_a_file_and_expands_to_its_frames(tmp_path):
    content = content_of("a.mp4")
    videos = rts.VideoFolder(
        write(tmp_path, {"cats/a.mp4": content, "dogs/b.MP4": content}), resize=32, crop=24
    )
    sample = pickle.loads(pickle.dumps(videos[1]))
    assert list(sample) == ["video", "label", "path"]
    rows = list(videos._expand(sample))
    assert [row | {"image": None} for row in rows] == [
        {"image": None, "seconds": seconds, "label": 1, "path": "dogs/b.MP4"} for seconds in (0.0, 1.0, 2.0)
    ]
    steps = [
        transforms.ToPILImage(),
        transforms.Resize(32),
        transforms.CenterCrop(24),
        transforms.PILToTensor(),
    ]
    for frame, (_, pixels) in zip(sample["video"], by_a_plain_loop(content, 1), strict=True):
        assert distance(frame["image"], transforms.Compose(steps)(pixels)) <= 2


@pytest.mark.parametrize("hflip", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_a_phones_video_is_upright(quarters, hflip, tmp_path):
    content = video(times=[0], turn={"degrees": 90 * quarters, "hflip": hflip})
    (frame,) = rts.VideoFolder(write(tmp_path, {"a.mp4": content}))[0]["video"]
    expected = np.rot90(every_frame(content)[0][1], quarters)
    assert np.array_equal(frame["image"].permute(1, 2, 0), expected[:, ::-1] if hflip else expected)


def images(samples):
    return torch.stack([frame["image"] for sample in samples for frame in sample["video"]])


def test_videos_in_a_store_and_at_a_url_reach_forked_workers(s3, web, tmp_path):
    content = web.files["a"] = content_of("a.mkv")
    filesystem, path = fs.FileSystem.from_uri(s3.uri("videos/a.mkv"))
    with filesystem.open_output_stream(path) as file:
        file.write(content)
    videos = rts.VideoFolder([write(tmp_path, {"a.mkv": content}), s3.uri("videos"), web.url("a")])
    begun = iter(videos[0]["video"])
    next(begun)
    local, stored, served = DataLoader(videos, num_workers=2, collate_fn=images)
    assert len(local) == 3 and torch.equal(local, stored) and torch.equal(local, served)
    assert web.requests == ["a"] and len(list(begun)) == 2


def test_a_urls_sample_follows_its_content_and_not_its_credentials(web):
    web.files["a"] = content_of("a.mp4")
    first, renewed = (rts.VideoFolder([web.url(f"a?token={n}")])[0] for n in range(2))
    assert fingerprint(first) == fingerprint(renewed) and "token" not in repr(first)
    sent = pickle.dumps(first)
    assert len(sent) < 1000 and torch.equal(images([pickle.loads(sent)]), images([first]))

    web.files["a"] = content_of("ntsc.mp4")
    digests = digests_of_samples([first, renewed, rts.VideoFolder([web.url("a")])[0]])
    assert 0 != digests[0] == digests[1] != digests[2]
    with pytest.raises(OSError, match="has changed"):
        images([pickle.loads(sent)])


def test_a_video_is_never_stored_with_its_credentials(web, tmp_path):
    web.files["a"] = content_of("a.mp4")
    sample = rts.VideoFolder([web.url("a?token=hunter2")])[0]
    with pytest.raises(rts.SampleError, match="Loop over it"):
        rts.export([{"kept": [sample["video"]]}], tmp_path, engine="local")


def test_a_bad_file_is_named_and_a_playlist_is_not_followed(tmp_path, web):
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{web.url('a.ts')}\n#EXT-X-ENDLIST\n".encode()
    files = {"half.mkv": content_of("a.mkv")[:3000], "sound.mp4": audio("mp4", "aac"), "list.m3u8": playlist}
    videos = rts.VideoFolder([write(tmp_path, files) / name for name in files])
    for sample, words in zip(videos, ["is cut off", "holds no video", "not read"], strict=True):
        with pytest.raises(OSError, match=f"{sample['path']} could not be decoded: .*{words}"):
            next(videos._expand(sample))
    assert not web.requests


def test_its_settings_are_checked_and_are_part_of_the_identity(tmp_path):
    first = of_dataset(rts.VideoFolder(write(tmp_path, {"a.mp4": b""})))
    assert first.difference(of_dataset(rts.VideoFolder(tmp_path, fps=1.0))) is None
    for name in "fps", "resize", "crop":
        assert first.difference(of_dataset(rts.VideoFolder(tmp_path, **{name: 2}))) == f"the dataset's {name}"
        for value in 0, "1":
            with pytest.raises((TypeError, ValueError), match=f"{name} must be"):
                rts.VideoFolder(tmp_path, **{name: value})


def converted_frame(_):
    frame = av.VideoFrame.from_ndarray(np.full((480, 640, 3), 128, np.uint8), "rgb24")
    return {"grey": int(frame.to_ndarray(format="gray")[0, 0])}


@pytest.mark.timeout(60)
def test_workers_do_not_hang_on_the_converter_that_pyav_has_cached_in_their_parent():
    class Frames:
        __getitem__ = staticmethod(converted_frame)

        def __len__(self):
            return 4

    def greys():
        return rts.export(Frames(), None, engine="local", num_workers=1).to_arrow()["grey"].to_pylist()

    expected = [converted_frame(0)["grey"]] * 4
    assert greys() == expected
    converted_frame(0)
    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(greys).result() == expected
