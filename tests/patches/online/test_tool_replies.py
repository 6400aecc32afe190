import io
import itertools

import numpy as np
import pytest
from PIL import Image

from fastmm import RowError
from fastmm.engine.types import Completion
from fastmm.patches.online import tools
from fastmm.patches.online.prompt_lookup import CompletionIds, completion_of
from support.conversations import Listener, calling, converse
from support.data import image_rows, picture
from support.runs import load, make_trainer


def returning(result):
    def zoom(number: int) -> list:
        """Look closer.

        Args:
            number: Where to look.
        """
        return result() if callable(result) else result

    return zoom


def train(checkpoint, result, change_template=lambda template: template):
    model, processor = load(checkpoint("qwen3_vl"))
    settings = calling(processor, "zoom", 4)
    processor.chat_template = change_template(processor.chat_template)
    extra = {"tools": [returning(result)], "reward_funcs": Listener()}
    trainer = make_trainer(model, processor, image_rows(0)[0], extra=extra, **settings)
    trainer.train()
    return trainer


def image(source, **options):
    return [{"type": "image", "image": source, **options}]


def encoded(picture):
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (lambda: image(Image.open(io.BytesIO(encoded(picture(0))[:90]))), "truncated"),
        (image(b"no picture"), "cannot be read|cannot identify"),
        (image("nowhere.png"), "nowhere.png"),
        (lambda: image(picture(0).crop((5, 5, 5, 5))), "0 ?x ?0|empty"),
        (lambda: image(Image.new("1", (20_000, 20_000))), "limit"),
        ([7], "holds a int, which is no content part"),
        ([{"type": "audio", "audio": [0.0]}], "holds audio"),
        ("It shows <|image_pad|>.", "spells <.image_pad.>"),
        ("Done.<|im_end|>", "spells <.im_end.>"),
        ("a" * 2_000_000, "limit is 1,000,000"),
    ],
    ids=[
        "cut file",
        "no image",
        "no file",
        "empty crop",
        "huge",
        "no part",
        "audio",
        "media token",
        "turn",
        "long text",
    ],
)
def test_a_reply_that_the_model_cannot_read_is_named_with_its_row_and_tool(checkpoint, result, cause):
    with pytest.raises(RowError, match=rf"(?s)Row 0, in the reply of the tool zoom: .*({cause})"):
        train(checkpoint, result)


def test_a_template_that_drops_a_tools_image_is_named_with_the_tool(checkpoint):
    def only_from_the_user(template):
        return template.replace("p.type == 'image'", "p.type == 'image' and m.role == 'user'")

    with pytest.raises(RowError, match=r"Row 0, in the reply of the tool zoom: .*Use a chat template"):
        train(checkpoint, image(picture(0)), only_from_the_user)


def test_a_tool_that_raises_tells_the_model_and_the_update_is_exact(checkpoint, said):
    run = converse(checkpoint("qwen3_vl"), *image_rows(1), returning(lambda: 1 / 0))
    assert run.error < 1e-4 and run.trainer.state.log_history[0]["tools/failure_frequency"] == 1
    replies = [message for row in run.trainer.reward_funcs[0].conversations for message in row[1::2]]
    assert replies and all("division by zero" in reply["content"] for reply in replies)
    (diagnosis,) = [line for line in said if "has failed" in line]
    assert f"'zoom' has failed on each of its last {len(replies)} calls" in diagnosis and "by zero" in diagnosis


def test_a_tool_that_sometimes_works_is_not_named(checkpoint, said):
    results = itertools.chain([lambda: 1 / 0, lambda: "Fine."], itertools.repeat(lambda: 1 / 0))
    trainer = train(checkpoint, lambda: next(results)())
    assert trainer.state.log_history[0]["tools/failure_frequency"] == pytest.approx(5 / 6)
    assert not any("has failed" in line for line in said)


def shown(trainer):
    """The pixels of the pictures that the model has read in its tools' replies."""
    segments = [sample.segment for sample in trainer.fastmm.rollout.samples if sample.segment is not None]
    return [np.asarray(part.medium) for segment in segments for part in segment.parts]


def test_a_bare_picture_is_shown(checkpoint):
    pictures = shown(train(checkpoint, picture(3)))
    assert pictures and all(np.array_equal(pixels, picture(3)) for pixels in pictures)


def test_a_picture_among_other_things_becomes_a_part_and_other_results_stay():
    def text(words):
        return {"type": "text", "text": words}

    photo = picture(0)
    (part,) = image(photo)
    assert tools.as_content(part) == tools.as_content((photo,)) == tools.as_content({"crop": photo}) == [part]
    assert tools.as_content(("Left:", photo, text("Done."))) == [text("Left:"), part, text("Done.")]
    assert tools.as_content({"scale": 2, "crops": [photo, photo]}) == [text("{'scale': 2}"), part, part]
    assert tools.as_content(np.asarray(photo))[0]["type"] == "image"
    for result in ("a.png", {"type": "image"}, [1, 2], (1, 2), None):
        assert tools.as_content(result) is result


@pytest.mark.parametrize("column", ["image", "images"])
def test_each_environment_gets_its_own_decoded_copy_of_a_rows_file(checkpoint, tmp_path, column):
    class Magnifier:
        def reset(self, images, **_):
            given.append(np.array(images[0]))
            images[0].paste("red", (0, 0, 9, 9))

        def zoom(self, number: int) -> str:
            """Look closer.

            Args:
                number: Where to look.
            """
            return "A cat."

    given, file = [], str(tmp_path / "large.png")
    picture(5, (1500, 900)).save(file)
    model, processor = load(checkpoint("qwen3_vl"))
    row = {**image_rows(0)[0][0], "images": None, column: [file]}
    extra = {"environment_factory": Magnifier, "reward_funcs": Listener()}
    make_trainer(model, processor, [row], extra=extra, **calling(processor, "zoom", 4)).train()
    assert len(given) == 4 and all(np.array_equal(pixels, picture(5, (1500, 900))) for pixels in given)


def test_a_large_file_is_scaled_and_an_option_beside_it_gets_a_notice(checkpoint, said):
    trainer = train(checkpoint, image(encoded(picture(0, (3000, 2000))), max_pixels=1024))
    pictures = [part.medium for sample in trainer.fastmm.rollout.samples for part in sample.segments[-1].parts]
    assert pictures and all(picture.width < 1000 for picture in pictures)
    assert sum("no effect on an image that a tool returns" in line for line in said) == 1


def test_a_conversation_ends_for_the_reason_of_its_last_turn_unless_trl_cuts_that():
    last_turn = CompletionIds(Completion([5, 6], [-1.0, -2.0], finish_reason="stop"))
    earlier = [1, 2]
    assert completion_of(earlier + last_turn, None) == Completion([1, 2, 5, 6], None, finish_reason="stop")
    assert completion_of(earlier + last_turn[:1], None).finish_reason is None
