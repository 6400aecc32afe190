import asyncio
import json

import pytest

import fastmm
from fastmm import rewards
from fastmm.__main__ import main
from fastmm.cli.rewards import reward_named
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


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that the search path is put back
    (tmp_path / "rows.jsonl").write_text(json.dumps({"question": "Half of 8?", "answer": 4}))
    return tmp_path


@pytest.mark.parametrize("source", ["def faulty(**_):\n    return [float('twelve')]\n", "float('twelve')\n"])
def test_a_command_leaves_an_error_of_the_users_code_its_traceback(checkpoint, folder, source):
    (folder / "own.py").write_text(source)
    words = f"eval --model {checkpoint('llama')} --data rows.jsonl --reward own.py:faulty --max_new_tokens 1"
    with pytest.raises(ValueError, match="twelve") as error:
        main(words.split())
    assert error.traceback[-1].path == folder / "own.py"


def test_a_reward_file_imports_its_neighbour_and_runs_once(folder):
    (folder / "judges").mkdir()
    (folder / "judges/its_neighbour.py").write_text("SCORE = 0.25")
    (folder / "judges/json.py").write_text("from its_neighbour import SCORE\nfirst = lambda: SCORE\nsecond = lambda: 1")
    first, second = reward_named("judges/json.py:first"), reward_named("./judges/json.py:second")
    assert first() == 0.25 and first.__globals__ is second.__globals__
    assert __import__("json") is json


@pytest.mark.release
def test_trls_accuracy_reward_can_be_named_and_reads_a_files_numbers(folder):
    reward, row = reward_named("trl.rewards:accuracy_reward"), fastmm.load_data("rows.jsonl")[0]
    completions = [[{"role": "assistant", "content": rf"\boxed{{{value}}}"}] for value in (4, 5)]
    assert reward(completions=completions, solution=[row["solution"]] * 2) == [1, 0]


def test_a_lazy_modules_function_can_be_named(folder):
    assert reward_named("trl.rewards:think_format_reward").__module__.startswith("trl.rewards")
