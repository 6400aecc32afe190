import threading

import pytest

from support.data import text_rows
from support.runs import load, make_trainer

ROWS = [{**text_rows(1)[0][0], "number": number} for number in range(3)]


def its_number(number, **_):
    return [float(value) for value in number]


def all_but_the_first(number, **_):
    return [10.0 * value if value else None for value in number]


@pytest.mark.parametrize("batch_size", [1, 7])
def test_any_batch_size_gives_means_over_rows(checkpoint, batch_size):
    lengths = []

    def length(completion_ids, **_):
        lengths.extend(map(len, completion_ids))
        return [0.0] * len(completion_ids)

    extra = {"eval_dataset": ROWS, "reward_funcs": [its_number, all_but_the_first, length]}
    settings = {"eval_strategy": "steps", "generation_kwargs": {"eos_token_id": list(range(60))}}
    model, tokenizer = load(checkpoint("llama"))
    trainer = make_trainer(model, tokenizer, ROWS, extra=extra, per_device_eval_batch_size=batch_size, **settings)
    metrics = trainer.evaluate()
    assert len(lengths) == 12
    assert metrics["eval_completions/mean_length"] == pytest.approx(sum(lengths) / 12)
    assert metrics["eval_rewards/its_number/mean"] == pytest.approx(1)
    assert metrics["eval_rewards/all_but_the_first/mean"] == pytest.approx(15)
    assert metrics["eval_reward"] == pytest.approx(11)


def test_evaluations_start_no_more_threads(checkpoint):
    trainer = make_trainer(*load(checkpoint("llama")), ROWS, extra={"eval_dataset": ROWS[:1]})
    trainer.evaluate()
    threads = set(threading.enumerate())
    trainer.evaluate()
    trainer.evaluate()
    assert set(threading.enumerate()) <= threads
