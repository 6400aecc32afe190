import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from fastmm import RowError
from fastmm.data.placement import prompt_with_media


def content(row):
    return [part.get("text", part.get(part["type"])) for part in prompt_with_media(row)[0]["content"]]


def asking(text, **columns):
    return {"prompt": [{"role": "user", "content": text}], **columns}


def test_columns_go_before_the_text_as_image_video_audio():
    assert content(asking("Hi", audio="a.wav", videos=["v.mp4"], image=["1.png", "2.png"])) == [
        "1.png",
        "2.png",
        "v.mp4",
        "a.wav",
        "Hi",
    ]


@given(st.lists(st.sampled_from(["image", "video", "audio", "text"]), min_size=1, max_size=8))
def test_media_go_at_their_tags(kinds):
    names = [f"{kind}{at}" for at, kind in enumerate(kinds)]
    text = "".join(name if kind == "text" else f"<{kind}>" for kind, name in zip(kinds, names, strict=True))
    columns = {f"{kind}s": [name for name in names if name.startswith(kind)] for kind in ("image", "video", "audio")}
    assert "".join(content(asking(text, **columns))) == "".join(names)


@pytest.mark.parametrize("images", [[], ["a"], ["a", "b", "c"], None])
def test_a_count_that_differs_is_an_error(images):
    with pytest.raises(RowError, match=f"2 image placeholder.*has {len(images or [])} image"):
        prompt_with_media(asking("<image> or <image>", images=images))


def test_a_tag_is_text_if_the_data_have_no_such_column():
    assert content(asking("What is <video> in HTML?", image="a.png")) == ["a.png", "What is <video> in HTML?"]


def test_fields_that_arrow_adds_are_ignored():
    parts = [{"type": "image", "text": None, "image": None}, {"type": "text", "text": "Hi", "image": None}]
    (row,) = Dataset.from_list([asking(parts, image="a.png", video=None)])
    assert prompt_with_media(row)[0]["content"] == [{"type": "image", "image": "a.png"}, {"type": "text", "text": "Hi"}]


def test_other_spellings_of_a_part():
    parts = [{"type": "image_url", "image_url": {"url": "a"}}, {"type": "video", "path": "b"}, {"audio": "c"}, "d"]
    assert content(asking(parts)) == ["a", "b", "c", "d"]


@pytest.mark.parametrize(
    "row",
    [
        asking([{"type": "video", "video": "a.mp4", "fps": 1}]),
        asking([{"type": "Video", "video": {"path": "a.mp4", "bytes": None, "FPS": 1}}]),
        asking([{"type": "video_url", "video_url": {"url": "a.mp4", "fps": 1}}]),
        asking([{"type": "video", "fps": 1}], video="a.mp4"),
        asking([{"type": "video", "fps": 1}], video={"url": "a.mp4", "fps": 1}),
        asking("<video>", videos=[{"type": "video", "video": "a.mp4", "fps": 1, "nframes": None}]),
        asking([], video={"path": "a.mp4", "fps": 1}),
    ],
)
def test_an_option_reaches_the_part_wherever_it_stands(row):
    assert prompt_with_media(row)[0]["content"] == [{"type": "video", "video": "a.mp4", "fps": 1}]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": []}, "load_data"),
        (asking("Hi", image="a", images=["b"]), "one column"),
        ({"prompt": [{"role": "system", "content": "Hi"}], "image": "a"}, "no user turn"),
        (asking([{"words": "Hi"}]), "no `type`"),
        (asking([{"type": "text", "content": "Hi"}]), "string under `text`"),
        (asking([{"text": "Hi", "image": "a"}]), "a part each"),
        (asking([{"type": "video", "fps": 1}], video={"path": "a", "fps": 2}), "`fps` twice, as 2 and 1"),
        (asking("Hi", images=[{"type": "video", "video": "a"}]), "type 'video' stands where image belongs"),
        (asking("Hi", image={"file": "a"}), "under `path`"),
        (asking("Hi", videos=[[{"path": "a.png", "max_pixels": 9}]]), "frame .* options .*max_pixels"),
    ],
)
def test_a_malformed_row_is_an_error(row, message):
    with pytest.raises(RowError, match=message):
        prompt_with_media(row)
