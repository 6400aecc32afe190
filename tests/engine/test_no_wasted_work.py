"""Work that cannot change the update is not done, and the update stays exact."""

import pytest
import torch
from transformers.modeling_outputs import BaseModelOutput
from trl import GRPOTrainer

from fastmm.engine.engine import Engine
from fastmm.engine.generation.sampling_params import SamplingParams
from fastmm.engine.prefill import host_cache
from fastmm.models.layers import fused
from fastmm.prompts.prompt import Prompt
from fastmm.utils import memory
from fastmm.utils.phases import METRICS
from support import oracle
from support.data import image_rows, picture, text_rows
from support.runs import Reward, Work, load, make_trainer, nudge, one_step, spy, trainable

FROZEN = {"finetune_vision_layers": False}


class ConstantReward(Reward):
    """The same for every completion of these rows."""

    def __init__(self, *constant):
        super().__init__()
        self.constant = constant

    def __call__(self, completion_ids, number, **_):
        rows = list(enumerate(zip(number, completion_ids, strict=True)))
        rewards = [1.0 if row in self.constant else at % 4 + sum(ids) % 3 / 7 for at, (row, ids) in rows]
        self.seen += zip(number, completion_ids, rewards, strict=True)
        return rewards


class OwnLoss(GRPOTrainer):
    """fastmm cannot know what such a loss does with a row, so it skips none."""

    def _compute_loss(self, *args):
        return super()._compute_loss(*args)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5"])
@pytest.mark.parametrize(("constant", "batch"), [((0,), 2), ((1,), 3), ((0, 2), 1), ((2,), 12)])
def test_zero_variance_groups_and_padding_are_not_computed(checkpoint, family, constant, batch):
    options = {"per_device_train_batch_size": batch, "extra": {"reward_funcs": ConstantReward(*constant)}}
    step = one_step(checkpoint(family), *image_rows(2, 1, 3), beta=0.0, **options)
    step.assert_exact()
    assert len({len(ids) for _, ids, _ in step.samples}) > 1
    assert step.work.trained_tokens == sum(len(ids) - 1 for row, ids, _ in step.samples if row not in constant)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5"])
def test_equal_completions_of_a_prompt_are_computed_once(checkpoint, family):
    sampling = {"top_k": 2, "max_completion_length": 3, "generation_kwargs": {"min_new_tokens": 3}}
    step = one_step(
        checkpoint(family), *image_rows(2, 1), num_generations=8, per_device_train_batch_size=16, **sampling
    )
    step.assert_exact()
    fed = {(row, *ids[:-1]) for row, ids, _ in step.samples}
    assert 2 < len(fed) <= 8 and step.work.trained_tokens == 2 * len(fed)


def test_with_a_kl_term_a_zero_variance_group_still_counts(checkpoint):
    step = one_step(checkpoint("llava"), *image_rows(2, 1), extra={"reward_funcs": ConstantReward(0)})
    step.assert_exact()
    assert step.work.trained_tokens == sum(len(ids) - 1 for _, ids, _ in step.samples)


@pytest.mark.parametrize("settings", [{}, {"num_iterations": 2, "loss_type": "grpo"}, {"loss_type": "vespo"}], ids=str)
def test_skipping_keeps_adams_momentum_and_trls_metrics(checkpoint, settings):
    runs = []
    for trainer_class in (GRPOTrainer, OwnLoss):
        model, processor = load(checkpoint("qwen2_5_vl"))
        nudge(model, 1)
        options = {"optim": "adamw_torch", "adam_epsilon": 1e-4, "learning_rate": 0.01, "max_steps": 4, **settings}
        extra = {"reward_funcs": ConstantReward(1, 3)}
        trainer = make_trainer(
            model, processor, image_rows(2, 1, 0, 0)[0], trainer_class=trainer_class, extra=extra, **options
        )
        before, work = trainable(model), Work(model)
        trainer.train()
        change = {name: weight - before[name] for name, weight in trainable(model).items()}
        runs.append((change, trainer.state.log_history[:-1], work.trained_tokens))
    (change, logs, fewer), (expected, expected_logs, more) = runs
    assert oracle.relative_error(change, expected) < 1e-4 and fewer < 0.7 * more
    for ours, theirs in zip(logs, expected_logs, strict=True):
        timeless = {name: value for name, value in theirs.items() if "second" not in name and "time" not in name}
        assert {name: ours[name] for name in timeless} == pytest.approx(timeless, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(("dropout", "prefills", "encodings"), [(0.0, 1, 1), (0.3, 3, 3)])
def test_the_first_use_check_shares_trainings_prefill_where_it_can(checkpoint, dropout, prefills, encodings):
    model, processor = load(checkpoint("qwen3_vl"), lora_dropout=dropout)
    nudge(model, 1)
    trainer, work = make_trainer(model, processor, image_rows(1)[0]), Work(model)
    trainer.train()
    length = len(trainer.fastmm.rollout.prompts[0])
    assert trainer.fastmm.policy.path == "shared" and work.lengths[length + 4] == 1
    assert (work.lengths[length], work.encoder_calls) == (prefills, encodings)


def test_a_prefill_runs_the_last_mlp_on_the_last_token_alone(checkpoint):
    model, _ = load(checkpoint("llama"))
    engine, prompt, widths = Engine(model), Prompt(torch.arange(9)), []
    engine.generate([prompt], SamplingParams(1, (), 0))  # with the first-use check
    for layer in engine.runner.structure.decoder.layers:
        layer.mlp.forward = lambda x, own=layer.mlp.forward: (widths.append(x.shape[1]), own(x))[1]
    engine.generate([prompt], SamplingParams(1, (), 0))
    assert widths == [9, 1]


def test_lora_on_dense_weights_runs_through_the_fused_kernel(checkpoint, monkeypatch):
    projected = set()
    spy(monkeypatch, fused, "project", lambda _, parts, *rest: projected.update(id(part.adapter.up) for part in parts))
    step = one_step(checkpoint("qwen3_vl"), *image_rows(1))
    step.assert_exact()
    assert projected == {id(weight) for name, weight in step.trainer.model.named_parameters() if "lora_B" in name}


def test_a_frozen_encoder_knows_media_by_their_content(checkpoint):
    rows, meanings = image_rows(2, 2, 2)
    rows[1]["images"] = [image.copy() for image in rows[0]["images"]]
    rows[2]["images"] = [image.copy() for image in rows[0]["images"]]
    rows[2]["images"][1].paste(picture(7, (9, 9)))
    for row, meaning in zip(rows, meanings, strict=True):
        meaning[0]["content"][:2] = [{"type": "image", "image": image} for image in row["images"]]
    step = one_step(checkpoint("qwen3_vl"), rows, meanings, lora=FROZEN)
    step.assert_exact()
    assert step.work.encoder_calls == 3


def test_new_encoder_weights_empty_the_cache(checkpoint):
    model, processor = load(checkpoint("llava"), **FROZEN)
    trainer, work = make_trainer(model, processor, image_rows(1)[0], max_steps=2, learning_rate=0.01), Work(model)
    trainer.train()
    assert work.encoder_calls == 1
    with torch.no_grad():
        model.get_base_model().model.multi_modal_projector.linear_1.bias += 1
    trainer.train()
    assert work.encoder_calls == 2


def test_the_cache_is_bounded_and_drops_what_has_gone_unused_longest(monkeypatch):
    monkeypatch.setattr(host_cache, "LIMIT", 100)
    cache = host_cache.HostCache()
    for key, size in (("a", 10), ("b", 10), ("too large", 26)):
        cache.put(key, {"features": [torch.ones(size)]})
    assert cache.get("a")["features"][0].shape == (10,)
    cache.put("c", torch.ones(10))
    assert [cache.get(key) is not None for key in ("a", "b", "c", "too large")] == [True, False, True, False]
    assert cache.size == 80


def test_the_cache_keeps_what_a_model_adds_to_its_encoders_output():
    output, cache = BaseModelOutput(last_hidden_state=torch.zeros(2)), host_cache.HostCache()
    output.pooler_output = [torch.ones(3)]
    cache.put("a", output)
    assert cache.get("a").pooler_output[0].tolist() == [1, 1, 1] and cache.size == 20


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_layers_are_recomputed_only_as_far_as_memory_needs_it(checkpoint, monkeypatch, family):
    runs = []
    for allowance in (1 << 30, 900_000, 0):
        monkeypatch.setitem(memory.CPU_ALLOWANCE, "activations", allowance)
        model, processor = load(checkpoint(family), use_gradient_checkpointing="unsloth")
        nudge(model, 1)
        calls = []
        for layer in model.get_base_model().get_decoder().layers:
            layer.mlp.register_forward_pre_hook(lambda *_, calls=calls: calls.append(torch._C._current_graph_task_id()))
        one_step(checkpoint(family), *image_rows(2), model=model, processor=processor).assert_exact()
        runs.append(sum(task != -1 for task in calls))  # those that ran inside a backward
        assert model.fastmm_activations.budget.held == 0
    assert 0 == runs[0] < runs[1] < runs[2]


def test_each_phases_seconds_and_the_tokens_per_second_are_logged(checkpoint):
    trainer = make_trainer(*load(checkpoint("llama")), text_rows(1)[0], beta=0.1)
    trainer.train()
    log = trainer.state.log_history[0]
    seconds, sampled = [log[f"seconds/{name}"] for name in METRICS], 4 * log["completions/mean_length"]
    assert all(seconds) and log["tokens_per_second/step"] * sum(seconds) == pytest.approx(sampled)
    assert log["tokens_per_second/rollout"] * log["seconds/rollout"] == pytest.approx(sampled)
