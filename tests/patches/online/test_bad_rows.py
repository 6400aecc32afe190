import threading

import datasets
import pytest
import torch
import transformers

from fastmm import RowError, check
from fastmm.prompts import image_parts
from support.data import picture
from support.runs import load, make_trainer, trainable

ASK = [{"role": "user", "content": "What?"}]


@pytest.fixture
def rows(tmp_path):
    for number in range(4):
        picture(number).save(tmp_path / f"{number}.png")
    return [{"prompt": ASK, "image": str(tmp_path / f"{number}.png"), "number": number} for number in range(4)]


KINDS = {
    "paths": lambda rows: rows,
    "image column": lambda rows: datasets.Dataset.from_list(rows).cast_column("image", datasets.Image()),
    "stream": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
    "stream with an image column": lambda rows: KINDS["image column"](rows).to_iterable_dataset(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_corrupt_file_stops_the_run_after_a_checkpoint_that_resumes_to_the_same_weights(
    checkpoint, rows, tmp_path, kind
):
    def trainer(folder):
        return make_trainer(
            *load(checkpoint("llava")), KINDS[kind](rows), max_steps=4, learning_rate=0.1, output_dir=tmp_path / folder
        )

    unbroken = trainer("unbroken")
    unbroken.train()
    (tmp_path / "2.png").write_bytes(b"not a picture")
    with pytest.raises(RowError, match=r"Row 2: .*2\.png"):
        trainer("out").train()
    assert (tmp_path / "out/checkpoint-2/adapter_model.safetensors").exists()

    picture(2).save(tmp_path / "2.png")
    resumed = trainer("out")
    resumed.train(resume_from_checkpoint=True)
    torch.testing.assert_close(trainable(resumed.model), trainable(unbroken.model), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "used"), [("paths", [0, 2, 2, 3]), ("image column", [0, 2, 2, 3]), ("stream", [0, 0, 2, 3])]
)
def test_a_missing_file_is_skipped_and_counted_if_asked(checkpoint, rows, tmp_path, said, kind, used):
    data = KINDS[kind](rows)
    (tmp_path / "1.png").unlink()
    trainer = make_trainer(*load(checkpoint("llava")), data, max_steps=4, learning_rate=0.1, on_bad_row="skip")
    trainer.train()
    assert [number for number, *_ in trainer.reward_funcs[0].seen[::4]] == used
    assert [log["skipped_rows"] for log in trainer.state.log_history[:4]] == [0, 1, 1, 1]
    assert sum("Row 1" in line and "1.png" in line for line in said) == 1


def test_a_stream_whose_rows_differ_in_their_columns_and_forms_trains(checkpoint, said):
    rows = [{"prompt": ASK, "number": 0, "hint": "a"}, {"prompt": "What?", "number": 1}]
    stream = datasets.IterableDataset.from_generator(lambda: iter(rows))
    assert "Give all prompts one form" in str(check(stream, checkpoint("llava")))
    trainer = make_trainer(*load(checkpoint("llava")), stream, gradient_accumulation_steps=4)
    trainer.train()
    assert [number for number, *_ in trainer.reward_funcs[0].seen[::4]] == [0, 1]
    assert any("Give all prompts one form" in line for line in said)


def test_skipping_gives_up_when_no_row_is_readable(checkpoint):
    with pytest.raises(RowError, match="No readable row"):
        make_trainer(*load(checkpoint("llava")), [{"prompt": ASK, "image": "gone.png"}] * 3, on_bad_row="skip").train()


@pytest.mark.parametrize("workers", [0, 2])
def test_each_medium_is_decoded_once_and_ahead_of_its_step(checkpoint, rows, monkeypatch, workers):
    decoded, load_image = [], image_parts.load_image
    events = {row["image"]: threading.Event() for row in rows}

    def counting(source, *sizing):
        decoded.append((source, threading.current_thread() is threading.main_thread()))
        events[source].set()
        return load_image(source, *sizing)

    class NextIsUnderWay(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, *_, **__):
            assert events[rows[min(3, state.global_step + 1)]["image"]].wait(60)

    monkeypatch.setattr(image_parts, "load_image", counting)
    extra = {"callbacks": [NextIsUnderWay]}
    make_trainer(
        *load(checkpoint("llava")),
        rows,
        max_steps=4,
        beta=0.1,
        learning_rate=0.1,
        dataloader_num_workers=workers,
        extra=extra,
    ).train()
    assert sorted(decoded) == [(row["image"], False) for row in rows]
