import itertools

import pytest
from datasets import Dataset

from support.data import text_rows
from support.runs import load, make_trainer


@pytest.mark.parametrize(("num_iterations", "rollouts"), [(1, 4), (2, 2)])
def test_a_random_transform_is_drawn_once_for_each_group(checkpoint, num_iterations, rollouts):
    counter, draws = itertools.count(), []

    def reward(draw, **_):
        draws.append(set(draw))
        return [float(row) for row in range(len(draw))]

    rows = Dataset.from_list(text_rows(1)[0])
    rows.set_transform(lambda batch: {**batch, "draw": [next(counter) for _ in batch["prompt"]]})
    settings = {"max_steps": 4, "num_iterations": num_iterations, "max_completion_length": 2}
    make_trainer(*load(checkpoint("llama")), rows, extra={"reward_funcs": reward}, **settings).train()
    assert [len(group) for group in draws] == [1] * rollouts
    assert len(set.union(*draws)) == rollouts
