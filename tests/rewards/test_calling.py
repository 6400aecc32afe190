import asyncio

import pytest

import fastmm
from fastmm import rewards
from fastmm.rewards.calling import call_reward, event_loop, unique_names
from fastmm.utils.errors import is_from_users_code
from support.data import text_rows
from support.runs import load, make_trainer


def test_training_and_evaluation_share_one_event_loop_and_the_same_names(checkpoint):
    limit, loops = asyncio.Semaphore(1), set()

    async def judge():
        async with limit:  # it binds itself to the loop on which a task first waits for it
            await asyncio.sleep(0)
            loops.add(asyncio.get_running_loop())
            return 0.5

    async def judged(completions, **_):
        return await asyncio.gather(*(judge() for _ in completions))

    model, tokenizer = load(checkpoint("llama"))
    rows, functions = text_rows(2)[0], [judged, rewards.pattern(""), rewards.pattern("zzzzzz")]
    expected = {"judged": 0.5, "pattern": 1, "pattern_2": 0}
    assert fastmm.evaluate(model, tokenizer, rows, functions, max_new_tokens=2).mean == expected
    trainer = make_trainer(model, tokenizer, rows, extra={"reward_funcs": functions})
    trainer.train()
    assert {name: trainer.state.log_history[0][f"rewards/{name}/mean"] for name in expected} == expected
    assert loops == {event_loop()}


def test_a_numbered_name_takes_no_other_functions_name():
    assert len(set(unique_names(["a", "a", "a_2", "a"]))) == 4


async def fails_later(**_):
    return [float("twelve")]


@pytest.mark.parametrize("function", [fails_later, lambda **_: [float("twelve")], lambda **_: map(float, ["twelve"])])
def test_an_error_in_a_reward_keeps_its_type_and_names_the_function(function):
    with pytest.raises(ValueError, match="twelve") as error:
        call_reward("judge", function, {"prompts": ["a"]}).result()
    assert is_from_users_code(error.value) and "'judge'" in error.value.__notes__[0]
