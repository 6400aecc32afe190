"""Prompts with a shared prefix: the exact update, and each prefix read once."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastmm.engine.engine import Engine
from fastmm.engine.prefill.prefix_tree import MIN_REST, MIN_TEXT, PrefixTree
from fastmm.engine.scoring.prefix_grad import OpenPrefix
from fastmm.engine.types import Prefix
from fastmm.prompts.builder import PromptBuilder
from fastmm.prompts.prompt import Prompt
from support.conversations import TokensRead
from support.data import picture, user
from support.media import frames
from support.rollouts import assert_sampled_from_the_policy, sample
from support.runs import Reward, load, make_trainer, nudge, one_step

SYSTEM = {"role": "system", "content": [{"type": "text", "text": "Answer briefly. " * 6}]}
QUESTIONS = ("Who is it?", "How many are there?", "Why?")


def questions(*media, system=()):
    """Each question about each medium, in an order that keeps no two about one medium together."""
    meanings = [[*system, user(medium, question)] for question in QUESTIONS for medium in media]
    return [{"prompt": meaning, "number": number} for number, meaning in enumerate(meanings)], meanings


def depths(step):
    ancestors = step.trainer.fastmm.policy.engine.prefix_tree.ancestors
    return {len(ancestors(prompt)) for prompt in step.trainer.fastmm.rollout.prompts}


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma3n", "llava_next", "smolvlm"])
def test_questions_on_two_pictures_after_one_system_message_give_the_exact_update(checkpoint, family, said):
    rows, meanings = questions(picture(0), picture(1), system=[SYSTEM])
    step = one_step(checkpoint(family), rows, meanings, lora={"finetune_vision_layers": True}, num_generations=2)
    assert step.error < 1e-4 and step.trainer.fastmm.policy.path == "shared" and depths(step) == {3}
    assert not any("in segments" in line for line in said)


@pytest.mark.parametrize(
    "settings",
    [
        {"per_device_train_batch_size": 1},
        {"per_device_train_batch_size": 3},
        {"per_device_train_batch_size": 12},
        {"beta": 0.0, "extra": {"reward_funcs": Reward(constant_for=(0, 2, 5))}},
        {"lora": {"use_gradient_checkpointing": False}},
    ],
    ids=["batch 1", "batch 3", "one micro-batch", "skipped groups", "no checkpointing"],
)
def test_however_the_rows_are_split_each_shared_prefix_gets_its_whole_gradient(checkpoint, settings):
    rows, meanings = questions(picture(0), picture(1), system=[SYSTEM])
    step = one_step(checkpoint("qwen3_5"), rows, meanings, num_generations=2, **settings)
    assert step.error < 1e-4 and depths(step) == {3} and not step.trainer.fastmm.policy.engine.kept
    assert step.trainer.fastmm.policy.path == "shared"


def test_a_video_with_three_questions_is_read_once_in_each_pass(checkpoint):
    rows, _ = questions({"type": "video", "video": frames(8), "fps": 2})
    model, processor = load(checkpoint("qwen3_vl"), use_gradient_checkpointing=False)
    sizes = {"num_generations": 2, "gradient_accumulation_steps": 3, "generation_kwargs": {"min_new_tokens": 6}}
    trainer = make_trainer(model, processor, rows, beta=0.1, **sizes)
    read = TokensRead(trainer)
    trainer.train()
    prompts = list(dict.fromkeys(trainer.fastmm.rollout.prompts))
    (shared,) = {trainer.fastmm.policy.engine.prefix_tree.ancestors(prompt)[1] for prompt in prompts}
    assert len(shared) > prompts[0].tokens["video"]
    once = len(shared) + sum(len(prompt) - len(shared) for prompt in prompts) + 6 * 5
    assert (read.sampling, read.scoring) == (once, 2 * once)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_sampling_after_a_shared_prefix_follows_the_policy(checkpoint, family):
    model, processor = load(checkpoint(family))
    nudge(model, 1)
    meanings = questions(picture(0), picture(1), system=[SYSTEM])[1]
    prompts = [prompt for prompt in map(PromptBuilder(processor).encode, meanings) for _ in range(2)]
    engine = Engine(model)
    completions = sample(engine, prompts)
    assert {len(engine.prefix_tree.ancestors(prompt)) for prompt in prompts} == {3}
    assert_sampled_from_the_policy(Engine(model), prompts, completions)  # which has looked for no shared prefixes


def test_a_prompt_that_attends_both_ways_is_not_cut(checkpoint):
    model, processor = load(checkpoint("paligemma"))
    processor.chat_template = "<image>{{ messages[0].content[1].text }}"
    prompts = [PromptBuilder(processor).encode([user(picture(0), question)]) for question in QUESTIONS]
    engine = Engine(model)
    assert_sampled_from_the_policy(Engine(model), prompts, sample(engine, prompts))


MEDIUM = 9
PIECES = {"long": [1] * MIN_TEXT, "other": [2] * MIN_TEXT, "a": [3], "b": [4, 4], "image": [MEDIUM] * 3}


@given(st.lists(st.tuples(st.lists(st.sampled_from(list(PIECES)), min_size=1, max_size=6), st.booleans()), max_size=8))
def test_a_shared_prefix_is_a_true_prefix_with_all_of_the_media_or_none_whatever_the_order(specifications):
    prompts = []
    for names, shade in specifications:
        media = {"pixel_values": torch.tensor([shade])} if "image" in names else {}
        prompts.append(Prompt(torch.tensor([token for name in names for token in PIECES[name]]), media))
    runner = SimpleNamespace(structure=SimpleNamespace(frames=None, never_sampled=[MEDIUM]))
    found, backwards = PrefixTree(runner, None, None), PrefixTree(runner, None, None)
    found.find(prompts)
    backwards.find(prompts[::-1])
    for prompt in prompts:
        ancestors = found.ancestors(prompt)
        assert list(map(len, ancestors)) == list(map(len, backwards.ancestors(prompt)))
        for shared in ancestors[1:]:
            assert shared.ids.equal(prompt.ids[: len(shared)]) and len(prompt) - len(shared) >= MIN_REST
            assert sum(shared in found.ancestors(other) for other in prompts) > 1
            if MEDIUM in shared.ids:
                assert shared.media == prompt.media and MEDIUM not in prompt.ids[len(shared) :]
            else:
                assert not shared.media
    ordered = found.in_order(prompts)
    for shared in {node for prompt in prompts for node in found.ancestors(prompt)}:
        places = [place for place, prompt in enumerate(ordered) if shared in found.ancestors(prompt)]
        assert places == list(range(places[0], places[-1] + 1))


@pytest.mark.parametrize("growth", [1, MIN_TEXT])
def test_a_thousand_prompts_that_each_extend_the_last_hold_a_few_times_the_longest(growth):
    ids = torch.arange(1000 * growth + MIN_REST) % 7
    prompts = [Prompt(ids[: number * growth + MIN_REST]) for number in range(1, 1001, 1 if growth == 1 else 8)]
    runner = SimpleNamespace(structure=SimpleNamespace(frames=None, never_sampled=[MEDIUM]))
    found = PrefixTree(runner, None, None)
    found.find(prompts)
    longest, *prefix_tree = found.ancestors(prompts[-1])
    assert len(prefix_tree[0]) > 0.75 * len(longest) and sum(map(len, prefix_tree)) < 6 * len(longest)


def test_a_gradient_that_comes_after_the_prompts_own_backward_is_an_error():
    hidden = torch.ones(1, 2, requires_grad=True) * 2
    opened = OpenPrefix(Prefix({}, torch.zeros(1, 1), 1, hidden, hidden, ()))
    late = opened.borrow().hidden.sum()
    opened.release().hidden.sum().backward()
    with pytest.raises(RuntimeError, match="would be lost"):
        late.backward()
