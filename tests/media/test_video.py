import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastmm import RowError
from fastmm.data.columns import column_media
from fastmm.media import video
from fastmm.prompts.builder import PromptBuilder
from support import oracle
from support.data import picture, user
from support.media import all_frames, frames, tone, write_video
from support.processes import python

CONTAINERS = {
    "a.mp4": {},
    "a.mkv": {},
    "a.ts": {},
    "a.webm": {"codec": "libvpx-vp9"},
    "unfinalised.webm": {"codec": "libvpx-vp9", "live": "1"},
}


def load_video(source, count=None, **stretch):
    """`count` evenly spaced frames, or else two a second, at their own size."""

    def plan(footage):
        taken = count or round(2 * footage.seconds)
        return [index * footage.frames // taken for index in range(taken)], lambda frame: frame

    return video.load_video(source, plan, 2, **stretch)


def clip_for_qwen(checkpoint, source, **options):
    processor = oracle.load_plain(checkpoint("qwen2_5_vl"))[1]
    return PromptBuilder(processor).encode([user({"type": "video", "video": source, **options})]).parts[0].medium


@pytest.fixture(scope="module")
def films(tmp_path_factory):
    """30 seconds at 4 frames a second, and every frame of each."""
    folder = tmp_path_factory.mktemp("films")
    paths = {name: write_video(folder / name, frames(120), **options) for name, options in CONTAINERS.items()}
    return {name: (path, all_frames(path)) for name, path in paths.items()}


@given(name=st.sampled_from(list(CONTAINERS)), pairs=st.integers(1, 20), start=st.integers(0, 20))
def test_seeking_finds_the_frames_that_decoding_everything_does(films, name, pairs, start):
    path, whole = films[name]
    clip = load_video(path, 2 * pairs, start=start)
    wanted = [4 * start + index * 4 * (30 - start) // (2 * pairs) for index in range(2 * pairs)]
    assert clip.times == pytest.approx([index / 4 - start for index in wanted])
    assert np.array_equal(clip.frames, whole[wanted])


def test_a_slightly_uneven_video_goes_by_frame_numbers_as_in_transformers(tmp_path):
    path = write_video(tmp_path / "a.mkv", frames(8), times=[0, 0.1, 0.2, 0.7, 1.1, 1.2, 1.5, 1.75])
    assert np.array_equal(load_video(path, 8).frames, all_frames(path))


def test_each_frame_of_a_very_uneven_video_is_the_one_on_screen_at_its_time(tmp_path):
    times = [0, 0.1, 0.2, 0.3, 1.4, 1.45, 2.9, 3.0]
    path = write_video(tmp_path / "a.mkv", frames(8), times=times)
    clip = load_video(path, 4)
    on_screen = [sum(own <= time for own in times) - 1 for time in clip.times]
    assert on_screen == [0, 3, 5, 5] and np.array_equal(clip.frames, all_frames(path)[on_screen])


def test_ten_hours_cost_a_bounded_number_of_decoded_frames(tmp_path, monkeypatch):
    path = write_video(tmp_path / "long.mp4", np.zeros((3600, 16, 16, 3), np.uint8), times=range(0, 36_000, 10))
    decoded, real_open = [], av.open

    class Counting:
        def __init__(self, *args, **options):
            self.container = real_open(*args, **options)

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.container.close()

        def __getattr__(self, name):
            return getattr(self.container, name)

        def decode(self, stream):
            return (decoded.append(1) or frame for frame in self.container.decode(stream))

    monkeypatch.setattr(av, "open", Counting)
    clip = load_video(path, 16)
    assert len(clip.frames) == 16 and clip.times[-1] > 33_000
    assert len(decoded) < 16 * 16  # a key frame every 12


def test_a_phones_rotation_is_undone_and_large_frames_shrink(checkpoint, tmp_path):
    upright = frames(8, size=(48, 96))
    path = write_video(tmp_path / "a.mp4", np.ascontiguousarray(np.rot90(upright, -1, (1, 2))), rotation=90)
    assert np.abs(load_video(path).frames.astype(int) - upright[::2]).mean() < 10
    assert clip_for_qwen(checkpoint, path, max_pixels=40 * 60).frames.shape == (4, 56, 28, 3)


@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm", "qwen2_5_vl", "qwen2_5_omni", "qwen3_omni_moe"])
def test_the_model_gets_the_true_times(checkpoint, films, family):
    processor = oracle.load_plain(checkpoint(family))[1]
    part = {"type": "video", "video": films["a.mp4"][0]}
    prompt = PromptBuilder(processor).encode(
        [user({**part, "nframes": 4}, {**part, "nframes": 2}, "?")]
        if "omni" in family
        else [user({**part, "nframes": 4}, "?")]
    )
    text = processor.decode(prompt.ids)
    if family == "qwen3_vl":  # it takes the frames at 0, 10, 19.75 and 29.75 s
        assert "<5.0 seconds>" in text and "<24.8 seconds>" in text
    elif family == "smolvlm":
        assert all(time in text for time in ("0:00:30", "00:01", "00:10", "00:19", "00:29"))
    elif family == "qwen2_5_vl":
        assert prompt.media["second_per_grid_ts"].tolist() == [15.0]
    else:
        assert prompt.media["video_second_per_grid"].tolist() == [15.0, 30.0]


def test_a_list_of_stills_is_one_video(tmp_path):
    paths = [str(tmp_path / f"{index}.png") for index in range(3)]
    for index, path in enumerate(paths):
        picture(index, (64, 48)).save(path)
    (source,) = column_media({"video": paths})["video"]
    clip = load_video(source)
    assert np.array_equal(clip.frames, frames(3)) and clip.times == (0, 0.5, 1)
    assert column_media({"videos": ["a.mp4", "b.mp4"]})["video"] == ["a.mp4", "b.mp4"]


def test_a_broken_video_is_named(films, tmp_path):
    whole = write_video(tmp_path / "whole.mp4", frames(120), movflags="faststart")
    data = (tmp_path / "whole.mp4").read_bytes()
    assert len(load_video(whole).frames) == 60
    for name, content in {"half.mp4": data[: len(data) // 2], "empty.mp4": b"", "text.mp4": b"hello"}.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(RowError, match=name):
            load_video(tmp_path / name)


@pytest.mark.slow
def test_a_process_can_fork_after_a_thread_has_decoded_video(tmp_path):
    """As `Dataset.map(num_proc=...)` and loader workers do. The child must not wait for threads that it lacks."""
    film = write_video(tmp_path / "a.mp4", frames(8, size=(640, 360)))
    script = f"""
import gc, os, signal
from concurrent.futures import ThreadPoolExecutor
from fastmm.media.video import load_video

gc.disable()
pool = ThreadPoolExecutor(1)
pool.submit(load_video, {film!r}, lambda footage: ([0, 4], lambda frame: frame), 2).result()
if (child := os.fork()) == 0:
    gc.collect()
    os._exit(0)
signal.signal(signal.SIGALRM, lambda *_: os.kill(child, signal.SIGKILL))
signal.alarm(30)
print(os.waitpid(child, 0)[1])
"""
    assert python("-c", script).strip() == "0"


@pytest.mark.parametrize("name", ["a.webm", "a.mkv"])
def test_a_sound_track_may_outlast_the_picture(tmp_path, name):
    options = {"codec": "libvpx-vp9", "sound_codec": "libopus"} if name == "a.webm" else {}
    path = write_video(tmp_path / name, frames(8), sound=tone(12), **options)
    clip = load_video(path)
    assert np.array_equal(clip.frames, all_frames(path)[::2]) and clip.footage.seconds == pytest.approx(2, abs=0.01)


def test_a_cut_file_with_sound_is_not_taken_for_a_short_one(tmp_path):
    write_video(tmp_path / "a.mkv", frames(120), sound=tone(30))
    data = (tmp_path / "a.mkv").read_bytes()
    with pytest.raises(RowError, match="before its stated length"):
        load_video(data[: len(data) // 3])


def test_a_tag_in_latin_1_does_not_matter(tmp_path):
    write_video(tmp_path / "a.mkv", frames(8))
    data = (tmp_path / "a.mkv").read_bytes()
    assert b"Lavf" in data and len(load_video(data.replace(b"Lavf", b"Caf\xe9")).frames) == 4


def test_slivers_and_too_many_large_frames_are_refused():
    with pytest.raises(RowError, match="limit of 65535 to a side"):
        load_video(np.zeros((2, 1, 100_000, 3), np.uint8))
    with pytest.raises(RowError, match="limit of 536870912 pixels in all"):
        load_video([picture(0, (1000, 1000))] * 600, 600)


def test_an_odd_max_frames_is_not_rounded_up(checkpoint, films):
    assert len(clip_for_qwen(checkpoint, films["a.mp4"][0], max_frames=7).frames) == 6


def test_a_sliver_is_padded_to_a_shape_that_the_processor_takes(checkpoint, tmp_path):
    path = write_video(tmp_path / "a.mkv", np.zeros((4, 2, 8000, 3), np.uint8))
    padded = np.zeros((4, 54, 8000, 3), np.uint8)  # 150 to 1
    videos = oracle.load_plain(checkpoint("qwen2_5_vl"))[1].video_processor
    _, rows, columns = videos([padded], do_sample_frames=False)["video_grid_thw"][0].tolist()
    assert clip_for_qwen(checkpoint, path, max_pixels=20_000).size == (14 * columns, 14 * rows)
