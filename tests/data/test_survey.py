import datasets
import pytest

from fastmm.data.survey import media_in
from support.data import picture, user

TEXT = {"prompt": [user("Hi")], "images": [], "note": "a.png"}
CONTAINERS = [list, datasets.Dataset.from_list, lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset()]


@pytest.mark.parametrize("container", CONTAINERS)
def test_text_has_none_and_a_later_row_is_found(container):
    assert media_in(container([TEXT] * 3)) == []
    assert media_in({"a": container([TEXT]), "b": container([TEXT, {**TEXT, "images": ["a.png"]}])}) == ["image"]


@pytest.mark.parametrize(
    ("row", "kinds"),
    [
        ({"messages": [user({"type": "video", "path": "a.mp4"})]}, ["video"]),
        ({"chosen": [{"role": "user", "content": "Hi", "images": ["a.png"]}]}, ["image"]),
        ({"prompt": "Hi", "audio": "a.wav", "image": picture(0)}, ["image", "audio"]),
        ({"prompt": "Hi", "teacher_images": ["a.png"]}, ["image"]),
        ({"prompt": "Hi", "chart": picture(0)}, ["image"]),
        ({"prompt": "Hi", "completion": [1, 2], "reference_image": picture(0)}, []),
    ],
)
def test_media_are_found_wherever_training_would_read_them(row, kinds):
    assert media_in([row]) == kinds


def test_an_audio_column_is_not_decoded():
    rows = datasets.Dataset.from_dict({"audio": [{"path": "missing.wav", "bytes": None}]})
    assert media_in(rows.cast_column("audio", datasets.Audio())) == ["audio"]
