"""Rows that call tools: the exact update, and each turn read once."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastmm.engine import parity_check
from fastmm.engine.engine import Engine
from fastmm.engine.generation import kv_cache
from fastmm.engine.generation.sampling_params import SamplingParams
from fastmm.engine.types import NotShareable
from fastmm.prompts.builder import Budget, MediaSettings, PromptBuilder
from fastmm.prompts.prompt import Continuation
from support.conversations import assert_turns_follow_the_policy, calling, converse, count, zoom
from support.data import SIZES, image_rows, picture, text_rows, user
from support.gpu_mode import gpu_mode
from support.runs import Work, load, make_trainer, nudge, trainable

ON_THE_ENCODER = {"finetune_vision_layers": True}


def assert_exact_and_read_once(run, scoring_passes=2):
    assert run.error < 1e-4 and run.trainer.fastmm.policy.path == "shared"
    assert set(run.calls) == {0, 1, 2, 3}
    once = sum(run.prompt_tokens) + sum(run.own_tokens)
    assert run.read.sampling <= once - len(run.own_tokens)  # a row's last token is never fed
    assert run.read.scoring <= scoring_passes * once - run.prompt_tokens[0]  # the first prefill serves the policy too


@pytest.mark.parametrize("lora", [ON_THE_ENCODER, {"finetune_vision_layers": False}], ids=["encoder", "frozen"])
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3", "llava_next"])
def test_rows_that_zoom_0_to_3_times_give_the_plain_models_update(checkpoint, family, lora):
    assert_exact_and_read_once(converse(checkpoint(family), *image_rows(2, 0), lora=lora))


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl_moe", "gemma4", "internvl", "smolvlm", "mistral3"])
def test_other_families_zoom_on_the_shared_path(checkpoint, family):
    run = converse(checkpoint(family), *image_rows(1), lora=ON_THE_ENCODER, router_aux_loss_coef=0.0)
    assert_exact_and_read_once(run)


@pytest.mark.parametrize("family", ["llama", "convolutional", "qwen3_5"])
def test_a_tool_that_returns_text(checkpoint, family):
    rows = image_rows(1, 1) if family == "qwen3_5" else text_rows(2)
    assert_exact_and_read_once(converse(checkpoint(family), *rows, count))


def test_an_environment_that_draws_on_the_picture_it_has_returned(checkpoint):
    class Canvas:
        def reset(self, **_):
            self._canvas = picture(0)

        def zoom(self, number: int) -> list:
            """Look closer.

            Args:
                number: Where to look.
            """
            self._canvas.paste(picture(100 + number))
            return [{"type": "image", "image": self._canvas}]

    run = converse(checkpoint("qwen3_vl"), *image_rows(1, 1), environment=Canvas)
    conversations = run.trainer.reward_funcs[0].conversations
    for sample, messages in zip(run.trainer.fastmm.rollout.samples, conversations, strict=True):
        numbers = [message["tool_calls"][0]["function"]["arguments"]["number"] for message in messages[:-1:2]]
        seen = [part.medium for part in sample.segment.parts] if numbers else []
        assert seen == [picture(100 + number) for number in numbers]
    assert run.read.sampling <= sum(run.prompt_tokens) + sum(run.own_tokens)


def test_each_picture_is_encoded_once_however_many_rows_ask_for_it(checkpoint):
    model, processor = load(checkpoint("qwen3_vl"), finetune_vision_layers=False)
    sizes = {"num_generations": 8, "per_device_train_batch_size": 4, "beta": 0.1}
    trainer = make_trainer(
        model, processor, image_rows(2)[0], extra={"tools": [zoom]}, **sizes, **calling(processor, "zoom", 8)
    )
    work = Work(model)
    trainer.train()
    assert sum(len(sample.segments[-1].parts) for sample in trainer.fastmm.rollout.samples if sample.segment) > 4
    assert work.encoder_calls == 2 + 2  # the prompt's pictures, and the two that the tool has


def test_a_model_that_fails_the_check_reads_whole_conversations_and_says_so(checkpoint, monkeypatch, said):
    def fail(*_, **__):
        raise NotShareable("it was told to")

    monkeypatch.setattr(parity_check, "require_parity_in_segments", fail)
    run = converse(checkpoint("qwen3_vl"), *image_rows(2))
    assert run.error < 1e-4 and sum("cannot read a prompt in segments" in line for line in said) == 1
    assert run.read.sampling > sum(run.prompt_tokens) + sum(run.own_tokens)


def test_without_memory_to_keep_the_turns_they_are_read_again_with_a_notice(checkpoint, monkeypatch, said):
    monkeypatch.setattr("fastmm.engine.generation.prefix_cache.turn_budget", lambda runner: 0)
    run = converse(checkpoint("qwen3_5"), *image_rows(2))
    assert run.error < 1e-4 and sum("between turns" in line for line in said) == 1


def test_a_reply_that_overruns_the_budget_is_dropped_whole_and_the_last_turn_stops_at_it(checkpoint):
    run = converse(checkpoint("qwen3_vl"), *image_rows(2, 1), max_completion_length=70)
    assert run.error < 1e-4 and max(run.own_tokens) <= 70 and 0 < max(run.calls) < 3


def test_a_rollout_with_tools_images_is_resumed_halfway(checkpoint, tmp_path):
    def train(folder, resume=None):
        model, processor = load(checkpoint("qwen3_vl"))
        nudge(model, 1)
        options = {"max_steps": 2, "num_iterations": 2, "save_strategy": "steps", "save_steps": 1}
        options |= calling(processor, "zoom", 4)
        trainer = make_trainer(
            model, processor, image_rows(1)[0], extra={"tools": [zoom]}, output_dir=folder, **options
        )
        trainer.train(resume)
        assert any(sample.segment for batch in trainer.fastmm.trl.microbatches for sample in batch["fastmm_samples"])
        return trainable(model)

    whole, resumed = train(str(tmp_path / "a")), train(str(tmp_path / "b"), str(tmp_path / "a/checkpoint-1"))
    assert all(torch.allclose(whole[name], resumed[name], atol=1e-6) for name in whole)


class Chat:
    """An engine, and rows that it goes on with turn by turn."""

    def __init__(self, folder):
        model, self.processor = load(folder)
        nudge(model, 1)
        self.engine = Engine(copy.deepcopy(model).eval())
        self.builder = PromptBuilder.for_model(model.config, self.processor, MediaSettings(), Budget())
        self.prompts = [self.builder.encode(meaning) for meaning in image_rows(1, 0)[1]]

    def sample(self, turns, limit, **options):
        never = tuple(self.engine.runner.structure.never_sampled)
        sampling = SamplingParams(limit, tuple(range(30)), 0, suppress_tokens=never, **options)
        completions = self.engine.generate(turns, sampling, may_continue=True)
        assert self.engine.path == "shared"
        assert_turns_follow_the_policy(self.engine, turns, completions)
        return completions

    def replied(self, turn, tokens, crop):
        images = [] if crop is None else [picture(crop, SIZES[crop])]
        reply = self.builder.encode([user(*images, "Go on")]).ids.tolist()
        return Continuation(turn.prompt, [*turn.tokens, *tokens, *reply], [*turn.images, *images], self.builder.adopt)


@pytest.fixture(scope="module", params=["gemma3", "qwen3_5"])
def chat(request, checkpoint):
    return Chat(checkpoint(request.param))


@settings(max_examples=8)
@given(
    crops=st.lists(st.lists(st.sampled_from([None, 0, 1]), min_size=2, max_size=2), min_size=2, max_size=5),
    limit=st.integers(1, 24),
    slots=st.integers(1, 4),
    is_rewritten=st.booleans(),
)
def test_later_turns_follow_the_policy_in_any_slot_past_any_window(chat, crops, limit, slots, is_rewritten):
    torch.manual_seed(limit)
    chat.engine.reset_prefix_cache()
    chat.engine.scheduler.max_slots = slots
    turns = [Continuation(chat.prompts[row % 2]) for row in range(len(crops))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kv_cache, "FIRST_CAPACITY", 4)
        for replies in zip(*crops, strict=True):
            sampled = [completion.tokens for completion in chat.sample(turns, limit)]
            if is_rewritten:  # as by a template that drops old thinking
                sampled[0] = sampled[0][len(sampled[0]) // 2 :]
            turns = list(map(chat.replied, turns, sampled, replies))
        chat.sample(turns, limit)


def test_each_turn_has_its_own_minimum_and_each_row_its_own_limit(chat):
    turns = [Continuation(chat.prompts[0])] * 4
    first = chat.sample(turns, 12, min_new_tokens=12)
    turns = [chat.replied(turn, done.tokens, 0) for turn, done in zip(turns, first, strict=True)]
    turns[0] = Continuation(turns[0].prompt, turns[0].tokens, turns[0].images, turns[0].adopt, max_new_tokens=3)
    assert [len(done.tokens) for done in chat.sample(turns, 30, min_new_tokens=30)] == [3, 30, 30, 30]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_on_a_gpus_branches_later_turns_replay_the_first_turns_batch(checkpoint, family):
    with gpu_mode(triton=False):
        chat = Chat(checkpoint(family))
        turns, batches = [Continuation(chat.prompts[0])] * 3, []
        for crop in (0, None, 1):
            sampled = chat.sample(turns, 10)
            turns = [chat.replied(turn, done.tokens, crop) for turn, done in zip(turns, sampled, strict=True)]
            batches.append(chat.engine.scheduler.batch)
    assert batches[0].graphs.enabled and batches == batches[:1] * 3
