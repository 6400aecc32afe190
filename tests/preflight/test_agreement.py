"""For every way to give a medium and its options, the check, the trainer and the plain processor agree."""

import base64
import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoProcessor

import fastmm
from support import oracle
from support.data import picture, user
from support.media import frames, tone, write_audio, write_video
from support.runs import load, make_trainer

ASKED = "What is it?"
SOURCES = {
    "path": lambda path: path,
    "file URL": lambda path: Path(path).as_uri(),
    "data URI": lambda path: (
        f"data:application/octet-stream;base64,{base64.b64encode(Path(path).read_bytes()).decode()}"
    ),
    "bytes": lambda path: Path(path).read_bytes(),
    "bytes and path": lambda path: {"bytes": Path(path).read_bytes(), "path": None},
}


def turn(*parts, **fields):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": ASKED}], **fields}]


# From the kind, the source and the options, to a row in which the medium comes before the question.
PLACES = {
    "part": lambda kind, source, options: {"prompt": turn({"type": kind, kind: source, **options})},
    "dict in a part": lambda kind, source, options: {"prompt": turn({"type": kind, kind: {kind: source, **options}})},
    "OpenAI part": lambda kind, source, options: {
        "prompt": turn({"type": f"{kind}_url", f"{kind}_url": {"url": source, **options}})
    },
    "placeholder": lambda kind, source, options: {"prompt": turn({"type": kind, **options}), kind: source},
    "column": lambda kind, source, options: {"prompt": turn(), f"{kind}s": [{kind: source, **options}]},
    "tag": lambda kind, source, options: {"problem": f"<{kind}>{ASKED}", kind: {"path": source, **options}},
    "turn": lambda kind, source, options: {"prompt": turn(**{f"{kind}s": [{"url": source, **options}]})},
    "options of the row": lambda kind, source, options: {
        "prompt": turn(),
        kind: source,
        "mm_processor_kwargs": options,
    },
    "column of another name": lambda kind, source, options: {
        "question": ASKED,
        f"{kind}_file": {"path": source, **options},
    },
    "messages as text": lambda kind, source, options: {
        "messages": json.dumps(turn({"type": kind, **options})),
        kind: source,
    },
}


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    """For each kind: a file, and each set of options with what the plain processor should be given under them."""
    folder = tmp_path_factory.mktemp("media")
    picture(0, (84, 84)).save(folder / "a.png")

    def film(count, side):
        return np.zeros((count, side, side, 3), np.uint8)

    return {
        "image": (
            str(folder / "a.png"),
            [
                ({"max_pixels": 56 * 56}, picture(0, (56, 56))),
                ({"min_pixels": 112 * 112}, picture(0, (112, 112))),
                ({"resized_width": 84, "resized_height": 28}, picture(0, (84, 28))),
            ],
        ),
        "video": (
            write_video(folder / "a.mp4", frames(16, size=(56, 56)), fps=4),
            [
                ({"fps": 1}, film(4, 56)),
                ({"nframes": 2}, film(2, 56)),
                ({"video_end": 3}, film(6, 56)),
                ({"max_pixels": 28 * 28}, film(8, 28)),
            ],
        ),
        "audio": (write_audio(folder / "a.wav", tone(0.4)), [({}, tone(0.4)), ({"audio_start": 0.2}, tone(0.2))]),
    }


def test_the_check_the_trainer_and_the_plain_processor_agree_on_the_tokens(checkpoint, media):
    folder, generator = checkpoint("qwen2_5_omni"), random.Random(0)
    model, processor = load(folder, use_gradient_checkpointing=False)
    plain_processor = AutoProcessor.from_pretrained(folder)
    rows, expected = [], []
    for place, kind in itertools.product(PLACES, media):
        path, choices = media[kind]
        form = generator.choice(list(SOURCES))
        options, medium = generator.choice(choices)
        row = {**PLACES[place](kind, SOURCES[form](path), options), "number": len(rows)}
        meaning = [user({"type": kind, kind: medium}, ASKED)]
        sized = {"do_resize": False} if options.keys() & {"min_pixels", "max_pixels"} else {}  # these have their size
        ids = oracle.encode(plain_processor, meaning, processor_kwargs=sized)["input_ids"][0].tolist()
        rows.append(row)
        expected.append(ids)

        report = fastmm.check([row], folder, processor=processor)
        placeholders = ids.count(plain_processor.tokenizer.convert_tokens_to_ids(getattr(processor, f"{kind}_token")))
        assert report.ok, (place, form, options, report.faults)
        assert (report.tokens[kind][1], report.tokens["total"][1]) == (placeholders, len(ids)), (place, form, options)

    trained = {}

    def reward(number, **_):
        for row, sample in zip(number, trainer.fastmm.rollout.samples, strict=True):
            trained[row] = sample.prompt.ids.tolist()
        return [float(place % 2) for place in range(len(number))]

    settings = {"num_generations": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": len(rows)}
    trainer = make_trainer(
        model, processor, fastmm.load_data(rows), max_completion_length=1, extra={"reward_funcs": reward}, **settings
    )
    trainer.train()
    assert trained == dict(enumerate(expected))
