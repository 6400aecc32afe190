import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastmm import RowError, rewards
from support.data import picture
from support.rewards import score

IOU = rewards.box_iou()
CAT, DOG = [0, 0, 10, 10], [20, 20, 30, 30]


def labelled(**boxes):
    return [{"bbox_2d": box, "label": label} for label, box in boxes.items()]


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("[0, 0, 10, 10]", [0, 0, 10, 20], 0.5),
        ('```json\n[{"bbox_2d": [20,20,30,30]}, {"bbox_2d": [0,0,10,10]}]```', "[[0,0,10,10],[20,20,30,30]]", 1),
        ("(0,0),(10,10)", np.array([CAT, DOG]), 0.5),
        ("<box>0 0 10 10</box>", "[[ 0  0 10 10]\n [20 20 30 30]]", 0.5),
        ('{"x1": 0, "x2": 10, "y1": 5, "y2": 20}', {"xmin": 0, "ymin": 5, "xmax": 10, "ymax": 20}, 1),
        ("[[0, 0], [10, 10]]", "0,0,10,10", 1),
        ("The cat is at [0, 0, 10, 10], so [0, 0, 10, 10] it is", [[0.0, 0.0, 10.0, 10.0]], 1),
        ("Perhaps [20, 20, 30, 30]. Final answer: [0, 0, 10, 10]", CAT, 1),
        ("[10, 10, 0, 0]", CAT, 0),
        ("[0, 0, 10, 10, 10]", CAT, 0),
        ("[]", [], 1),
        ("[0, 0, 1, 1]", [], 0),
        ("none", CAT, 0),
    ],
)
def test_boxes_are_read_in_each_notation(text, answer, expected):
    assert score(IOU, text, answer) == pytest.approx(expected)


@pytest.mark.parametrize("answer", [labelled(cat=CAT, dog=DOG), {"bbox": [CAT, DOG], "category": ["cat", "dog"]}])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (json.dumps(labelled(Dog=DOG, cat=CAT)), 1),
        (json.dumps(labelled(dog=CAT, cat=DOG)), 0),
        (json.dumps(labelled(cat=CAT, hen=DOG)), 0.5),
        (json.dumps({"cat": CAT, "dog": DOG}), 1),
        (f"The dog is at {CAT} and the cat at {DOG}", 0),
        (f"<ref>cat</ref><box>[{CAT}, {DOG}]</box>", 0.5),
        (json.dumps([CAT, DOG]), 0),
    ],
)
def test_a_wrong_label_is_a_miss(text, answer, expected):
    assert score(IOU, text, answer) == expected


def test_a_label_is_needed_only_to_tell_boxes_apart():
    assert score(IOU, str(CAT), labelled(cat=CAT)) == score(IOU, json.dumps(labelled(dog=CAT)), CAT) == 1
    assert score(IOU, json.dumps(labelled(dog=CAT)), labelled(cat=CAT)) == 0


@pytest.mark.parametrize("answer", [[50, 50, 10, 10], [CAT, [1, 2, 3]], [0, 0, 10, 10, 1], {"x": 1, "y": 1, "w": 2}])
def test_a_reference_that_is_not_all_boxes_is_refused(answer):
    with pytest.raises(RowError, match="needs boxes"):
        score(IOU, str(CAT), answer)


BOXES = st.lists(st.tuples(*[st.integers(0, 4)] * 2, *[st.integers(5, 8)] * 2), min_size=1, max_size=3, unique=True)


@given(BOXES, BOXES)
def test_box_iou_is_that_of_the_best_matching_by_counting_pixels(found, right):
    def iou(*boxes):
        first, second = (set(itertools.product(range(x1, x2), range(y1, y2))) for x1, y1, x2, y2 in boxes)
        return len(first & second) / len(first | second)

    fewer, more = sorted([found, right], key=len)
    best = max(sum(map(iou, fewer, order)) for order in itertools.permutations(more))
    assert score(IOU, str(found), right) == pytest.approx(best / len(more))


def test_scaled_boxes_are_of_the_image_as_it_is_stored(tmp_path):
    picture(0, (4000, 2000)).save(file := tmp_path / "wide.jpg")
    in_prompt = [{"role": "user", "content": [{"type": "image", "image": str(file)}]}]
    for row in ({"images": [str(file)]}, {"image": picture(0, (4000, 2000))}, {"prompts": in_prompt}):
        assert score(rewards.box_iou(scale=1000), "[0, 500, 500, 1000]", [0, 1000, 2000, 2000], **row) == 1
    with pytest.raises(RowError, match="needs the row's image"):
        score(rewards.box_iou(scale=1000), "[0, 0, 1, 1]", [0, 0, 1, 1])


@pytest.mark.parametrize("text", ["[0, 0.5, 0.25, 1]", "<loc0512><loc0000><loc1024><loc0256> cat", "[0, 50, 50, 100]"])
@pytest.mark.parametrize("answer", [[0, 50, 50, 100], [0.0, 0.5, 0.25, 1.0]])
def test_fractions_and_location_tokens_are_of_the_image(text, answer):
    assert score(IOU, text, answer, image=picture(0, (200, 100))) == 1
