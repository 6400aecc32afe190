import io

import numpy as np
import pytest

from fastmm import RowError
from fastmm.data.placement import prompt_with_media
from support.data import picture
from support.media import tone, write_audio


def placed(text="Hi", kinds=("image", "video", "audio"), **columns):
    """The media parts of a row's prompt, and its notices as one text."""
    notes = {}
    (turn,) = prompt_with_media({"prompt": [{"role": "user", "content": text}], **columns}, kinds, notes)
    return [part for part in turn["content"] if part["type"] != "text"], "\n".join(notes.values())


def png():
    file = io.BytesIO()
    picture(0).save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "cell", "kind"),
    [
        ("image_path", "pictures/0001", "image"),
        ("imageUrl", "https://example.com/photo?id=1", "image"),
        ("Image", "a.JPG", "image"),
        ("chart", picture(0), "image"),
        ("chart", png(), "image"),
        ("scan", np.zeros((8, 8, 3), np.uint8), "image"),
        ("clip", "https://example.com/a.mp4", "video"),
        ("frames", ["0.png", "1.png"], "video"),
        ("audio_filepath", "a.mp4", "audio"),
        ("recording", {"array": [0.0, 0.1], "sampling_rate": 8000}, "audio"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_the_only_media_of_a_row_are_used_whatever_their_column_is_called(name, cell, kind):
    (part,), notes = placed(**{name: cell})
    assert part["type"] == kind and (part[kind] is cell or part[kind] == cell)
    assert f"`{name}` is given to the model as its {kind}" in notes


def test_bytes_under_any_name_are_known_by_their_header(tmp_path):
    write_audio(tmp_path / "a.wav", tone(0.1))
    (part,), _ = placed(utterance={"bytes": (tmp_path / "a.wav").read_bytes(), "path": None}, blob=b"no medium")
    assert part["type"] == "audio"


def test_each_medium_is_used_once_and_in_the_order_of_the_columns():
    first, second = picture(0), picture(1)
    parts, notes = placed(image_1=first, image_2=second, image_3=None, file_name="a.png", image_path="a.png")
    assert [part["image"] for part in parts] == [first, second]
    assert "file_name" not in notes and "image_path" not in notes


def test_a_tag_takes_its_medium_from_another_column_beside_other_media():
    parts, _ = placed("<audio>", image="a.png", wav="a.wav")
    assert [part["type"] for part in parts] == ["image", "audio"]


@pytest.mark.parametrize(
    ("columns", "named"),
    [
        ({"target_image": picture(0)}, "target_image"),
        ({"source": "gone.png"}, "source"),
        ({"extra_info": {"image": "a.png", "index": 1}}, "extra_info.image"),
        ({"image": "a.png", "image2": "b.png"}, "image2"),
        ({"image": "a.png", "audio_path": "a.wav"}, "audio_path"),
        ({"image_path": "a.png", "kinds": ()}, "image_path"),
    ],
)
def test_media_that_the_model_is_not_given_are_named(columns, named):
    parts, notes = placed(**columns)
    assert len(parts) == ("image" in columns)
    assert "is not given the" in notes and f"`{named}`" in notes


def test_ordinary_columns_are_left_alone():
    ordinary = {"picture": "A dog on a hill.", "video_id": "abc", "image_size": [4, 3], "url": "https://example.com"}
    assert placed(answer="a.png", **ordinary) == ([], "")
    assert placed(image="a.png", mask=picture(0), image_name="a.png")[1] == ""


def test_a_column_of_options_applies_unless_it_may_be_a_fact_about_the_video():
    videos = ["a.mp4", {"path": "b.mp4", "max_pixels": 9}]
    parts, notes = placed(videos=videos, max_pixels="784", nframes=4.0, use_audio_in_video="False", fps=30)
    shared = {"type": "video", "nframes": 4, "use_audio_in_video": False}
    assert parts == [{**shared, "video": "a.mp4", "max_pixels": 784}, {**shared, "video": "b.mp4", "max_pixels": 9}]
    assert "`fps` is taken as data" in notes


@pytest.mark.parametrize("cell", ["3,136", "3.136", "n/a"])
def test_an_option_that_is_no_whole_number_is_refused(cell):
    with pytest.raises(RowError, match=r"`max_pixels` is .*without separators"):
        placed(image="a.png", **{"Max Pixels": cell})


def test_a_column_gives_bare_samples_their_rate():
    assert placed(audio=[0.0, 0.1], sampling_rate=8000)[0][0]["sampling_rate"] == 8000


def test_messages_stored_as_text_are_not_taken_for_a_rendered_prompt():
    with pytest.raises(RowError, match="load_data"):
        prompt_with_media({"prompt": '[{"role": "user", "content": "Hi"}]'})
