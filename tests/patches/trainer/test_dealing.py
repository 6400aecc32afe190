"""Two processes read each prompt once in all, and evaluate each row once."""

from contextlib import nullcontext
from itertools import chain

import pytest
import torch
from hypothesis import given, strategies
from transformers import TrainerCallback

from fastmm.engine.types import Completion
from fastmm.patches.online import lookahead
from fastmm.patches.trainer.dealing import regrouped
from fastmm.utils import processes
from support import oracle, runs, trainers
from support.data import image_rows, picture
from support.gpu_mode import gpu_mode
from support.pairs import results_of_a_pair
from support.runs import Work, load, nudge, trainable

pytestmark = pytest.mark.slow


def trained(trainer, work):
    """The change in the weights, and the tokens read after the first step, in which each process checks the engine."""
    before, counts = trainable(trainer.model), []
    counter = TrainerCallback()
    counter.on_step_end = lambda *_, **__: counts.append(work.tokens)
    trainer.add_callback(counter)
    trainer.train()
    assert trainer.fastmm.policy.path == "shared"
    change = {name: weight - before[name] for name, weight in trainable(trainer.model).items()}
    return {"change": change, "tokens": counts[-1] - counts[0]}


def grpo(folder, count, on_gpu=False):
    model, processor = load(folder)
    nudge(model, 0)
    settings = {"max_steps": 3, "learning_rate": 0.1, "gradient_accumulation_steps": 4 // count}
    settings["max_completion_length"] = 2
    trainer = runs.make_trainer(model, processor, image_rows(2, 1, 1, 3, 0, 1)[0], **settings)
    engine, generate = trainer.fastmm.policy.engine, trainer.fastmm.policy.engine.generate

    def scripted(prompts, *args):  # each row's completion is the same, whichever process samples it
        generate(prompts, *args)
        rows = enumerate(prompts, processes.index() * len(prompts))
        return [Completion([len(prompt) % 200, 3 + at][: 1 + at % 2], None) for at, prompt in rows]

    engine.generate = scripted
    joint = []
    with pytest.MonkeyPatch.context() as patch, gpu_mode(triton=False) if on_gpu else nullcontext():
        runs.spy(patch, lookahead, "ScoredAhead", lambda *_: joint.append(1))
        return trained(trainer, Work(model)) | {"joint passes": len(joint)}


def sft(folder, count):
    """Each step has two pictures with four questions each, in an order that dealing in turn would part."""
    model, processor = load(folder)
    nudge(model, 0)
    order = [2 * step + which for step in range(3) for which in (0, 0, 1, 0, 1, 1, 0, 1)]
    pictures = [picture(seed, (140, 140)) for seed in range(6)]
    rows = [{"prompt": [{"role": "user", "content": f"{at}?"}], "image": pictures[own]} for at, own in enumerate(order)]
    settings = {"max_steps": 3, "learning_rate": 0.1, "gradient_accumulation_steps": 4 // count}
    return trained(
        trainers.make_trainer("sft", model, processor, trainers.answered("sft", rows), **settings), Work(model)
    )


def evaluated(method, folder, rows):
    model, processor = load(folder)
    data = trainers.answered(method, image_rows(1, 0, 1, 0, 0, 1, 0)[0][:rows])
    trainer = trainers.make_trainer(method, model, processor, data, per_device_eval_batch_size=2)
    nudge(model, 2)
    return trainer.evaluate(data)["eval_loss"]


def evaluated_in_groups(folder):
    """Three rows, so that the second round is half filled with the first row."""

    def reward(number, **_):
        return [float(10**row) for row in number]

    rows = image_rows(0, 0, 0)[0]
    settings = {"per_device_eval_batch_size": 4, "max_completion_length": 1, "num_completions_to_print": 0}
    trainer = runs.make_trainer(*load(folder), rows, extra={"reward_funcs": reward}, log_completions=True, **settings)
    trainer.fastmm.take_groups = list
    return trainer.evaluate(rows)["eval_reward"], len(trainer.fastmm.logged_groups)


EVALUATIONS = [("sft", 5), ("sft", 7), ("dpo", 5), ("dpo", 7)]  # an idle process, and a short batch beside a whole one


def everything(folder):
    results = {"grpo": grpo(folder, 2), "sft": sft(folder, 2)}
    results["groups"] = evaluated_in_groups(folder)
    return results | {(method, rows): evaluated(method, folder, rows) for method, rows in EVALUATIONS}


@pytest.fixture(scope="module")
def pair(checkpoint):
    return results_of_a_pair(everything, checkpoint("qwen2_5_vl"))[0]


@pytest.mark.parametrize("run", [grpo, sft])
def test_two_processes_read_what_one_reads_and_make_its_update(run, pair, checkpoint):
    alone = run(checkpoint("qwen2_5_vl"), 1)
    first, second = (own[run.__name__] for own in pair)
    assert first["tokens"] and second["tokens"] and first["tokens"] + second["tokens"] <= 1.05 * alone["tokens"]
    assert oracle.relative_error(first["change"], alone["change"]) < 1e-4
    torch.testing.assert_close(first["change"], second["change"], rtol=0, atol=0)


@pytest.mark.release
def test_on_a_gpu_each_process_scores_short_micro_batches_in_one_pass(checkpoint):
    alone = grpo(checkpoint("qwen2_5_vl"), 1)
    for own in results_of_a_pair(grpo, checkpoint("qwen2_5_vl"), 2, True)[0]:
        assert own["joint passes"] == 3 and alone["joint passes"] == 0
        assert oracle.relative_error(own["change"], alone["change"]) < 1e-4


@pytest.mark.parametrize(("method", "rows"), EVALUATIONS)
def test_the_held_out_loss_is_that_of_one_process(method, rows, pair, checkpoint):
    expected = evaluated(method, checkpoint("qwen2_5_vl"), rows)
    assert [own[method, rows] for own in pair] == pytest.approx([expected] * 2, rel=1e-5)


def test_the_held_out_reward_and_its_log_have_each_row_once(pair):
    assert [own["groups"] for own in pair] == [(pytest.approx(111 / 3), 1)] * 2


@given(strategies.lists(strategies.integers(0, 4), min_size=12, max_size=12), strategies.sampled_from([2, 3, 4]))
def test_regrouping_keeps_every_row_and_each_share_its_size(keys, count):
    shares = [list(range(index, 12, count)) for index in range(count)]
    result = regrouped(shares, keys.__getitem__)
    assert sorted(chain(*result)) == list(range(12)) and list(map(len, result)) == list(map(len, shares))
    assert regrouped(shares, lambda row: row) == shares
