"""Options that releases of TRL treat differently. On each release, each one works or gives a clear message."""

import copy
import dataclasses
import importlib
import inspect

import peft
import pytest
import torch
import trl
from packaging.version import Version

from fastmm.engine.engine import Engine
from fastmm.engine.generation.sampler import Completion
from support import oracle
from support.data import image_rows, picture, text_rows
from support.runs import Reward, load, make_trainer, nudge, one_step, trainable

pytestmark = pytest.mark.every_release

RELEASE = Version(trl.__version__)
CALL = '<tool_call>\n{"name": "zoom", "arguments": {}}\n</tool_call><|im_end|>'


def taking(argument):
    offered = inspect.signature(trl.GRPOTrainer.__init__).parameters
    return pytest.mark.skipif(argument not in offered, reason=f"this release has no {argument}")


def template(name):
    """TRL knows how to parse tool calls only for its own copies of chat templates."""
    return getattr(importlib.import_module("trl.chat_template_utils"), f"{name}_chat_template")


def test_liger_and_trls_other_samplers_give_a_notice_and_the_exact_update(checkpoint, said):
    names = ("use_liger_kernel", "use_liger_loss", "use_transformers_paged", "use_transformers_continuous_batching")
    asked = {name: True for name in names if name in trl.GRPOConfig.__dataclass_fields__}
    one_step(checkpoint("llava"), *image_rows(2), **asked).assert_exact()
    assert "use_liger_kernel" in asked
    assert [sum(f"{name}=True is not needed" in line for line in said) for name in asked] == [1] * len(asked)


def test_kl_is_measured_from_an_sft_adapter_and_not_from_the_base(checkpoint, tmp_path):
    warmed_up, processor = load(checkpoint("llava"))
    nudge(warmed_up, 1)
    warmed_up.save_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(oracle.load_plain(checkpoint("llava"))[0], tmp_path, is_trainable=True)

    trainer = make_trainer(copy.deepcopy(model), processor, image_rows(2)[0], beta=0.5)
    trainer.train()
    assert trainer.state.log_history[0]["kl"] < 1e-9
    one_step(checkpoint("llava"), *image_rows(2), model=model, processor=processor, beta=0.5).assert_exact()


def test_rows_without_advantage_are_skipped_and_the_update_stays_exact(checkpoint):
    rows, meanings = image_rows(1, 2)
    step = one_step(checkpoint("llava"), rows, meanings, beta=0.0, extra={"reward_funcs": Reward(constant_for={0})})
    step.assert_exact()
    assert step.work.trained_tokens <= sum(len(ids) for number, ids, _ in step.samples if number == 1)


def test_evaluation_alone_gives_the_mean_reward_of_its_rows(checkpoint):
    rows = image_rows(2, 1)[0]
    options = {"extra": {"eval_dataset": rows}, "per_device_eval_batch_size": 4, "beta": 0.1}
    trainer = make_trainer(*load(checkpoint("llava")), rows, **options)
    trainer.evaluate()
    rewards = [reward for *_, reward in trainer.reward_funcs[0].seen]
    assert len(rewards) == 8 and trainer.fastmm.policy.path == "shared"
    assert trainer.state.log_history[-1]["eval_reward"] == pytest.approx(sum(rewards) / 8)


def test_a_resumed_run_keeps_its_adapter_and_its_reference(checkpoint, tmp_path):
    def trainer():
        model, processor = load(checkpoint("llava"))
        nudge(model, 1)
        settings = {"max_steps": 2, "learning_rate": 0.1, "beta": 0.5, "save_strategy": "steps", "save_steps": 1}
        return make_trainer(model, processor, image_rows(2, 1)[0], output_dir=str(tmp_path), **settings)

    whole, resumed = trainer(), trainer()
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(trainable(resumed.model), trainable(whole.model))
    kl, kl_resumed = ([log["kl"] for log in run.state.log_history if "kl" in log][1] for run in (whole, resumed))
    assert kl > 0 and kl_resumed == pytest.approx(kl)


@taking("tools")
@pytest.mark.parametrize("family", ["llama", "qwen3_vl"])
def test_a_tool_call_trains_exactly_or_is_refused_by_name(checkpoint, monkeypatch, family):
    def zoom() -> str:
        """Look closer."""
        return "closer" if family == "llama" else [{"type": "image", "image": picture(9)}]

    model, processor = load(checkpoint(family))
    tokenizer = getattr(processor, "tokenizer", processor)
    rows, (meaning,) = text_rows(1) if family == "llama" else image_rows(2)
    settings = {"extra": {"tools": [zoom]}, "max_completion_length": 300}
    if family != "llama" and Version("1.1") > RELEASE:
        processor.chat_template = template("qwen3")
        with pytest.raises(NotImplementedError, match=r"tools only for text models.*upgrade trl"):
            make_trainer(model, processor, rows, **settings)
        return
    processor.chat_template = tokenizer.chat_template = template("qwen3" if family == "llama" else family)

    call = tokenizer.encode(CALL)
    answers = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in ("a", "bc", "def", "ghij")]
    generate, turns = Engine.generate, []

    def two_rows_call_the_tool(self, prompts, sampling, *args):
        turns.append(prompts)
        assert len(generate(self, prompts, dataclasses.replace(sampling, max_new_tokens=2), *args)) == len(prompts)
        scripted = [call, call, *answers[2:]] if len(turns) == 1 else answers[:2]
        return [Completion(list(tokens), None) for tokens in scripted]

    monkeypatch.setattr(Engine, "generate", two_rows_call_the_tool)
    nudge(model, 1)
    plain, before = copy.deepcopy(model), trainable(model)
    trainer = make_trainer(model, processor, rows, **settings)
    trainer.train()
    assert trainer.state.log_history[0]["tools/call_frequency"] == 0.5 and trainer.fastmm.policy.path == "shared"

    inputs = oracle.encode(processor, meaning, tools=[zoom], chat_template=trainer.chat_template)
    seen = trainer.reward_funcs[0].seen
    rewards = torch.tensor([reward for *_, reward in seen])
    total, tokens = 0, 0
    for row, (_, ids, reward) in enumerate(seen):
        whole = {"input_ids": torch.cat([inputs["input_ids"], torch.tensor([ids])], 1)}
        if family != "llama":
            pictures = [*rows[0]["images"], *[picture(9)] * (row < 2)]
            whole |= processor.image_processor(pictures, return_tensors="pt")
            whole["mm_token_type_ids"] = (whole["input_ids"] == model.config.image_token_id).int()
        logprobs = plain(**whole).logits[0, -len(ids) - 1 : -1].log_softmax(1)[range(len(ids)), ids]
        sampled = torch.cat([logprobs[: len(call) * (row < 2)], logprobs[-len(answers[row]) :]])
        total -= (reward - rewards.mean()) / (rewards.std() + 1e-4) * sampled.sum()
        tokens += len(sampled)
    (total / tokens).backward()
    expected = {name: weight.grad for name, weight in plain.named_parameters() if weight.grad is not None}
    assert oracle.relative_error({name: before[name] - now for name, now in trainable(model).items()}, expected) < 1e-4


@taking("environment_factory")
def test_an_environments_observation_is_added_once_to_each_row(checkpoint):
    class Room:
        def reset(self, **_):
            return " Look."

        def wait(self) -> str:
            """Do nothing."""
            return "done"

    model, tokenizer = load(checkpoint("llama"))
    tokenizer.chat_template = template("qwen3")
    trainer = make_trainer(model, tokenizer, text_rows(1)[0], extra={"environment_factory": Room}, max_steps=2)
    trainer.train()
    (prompt,) = set(trainer.fastmm.rollout.prompts)
    assert "Count Look.<|im_end|>" in tokenizer.decode(prompt.ids) and trainer.fastmm.policy.path == "shared"


@taking("rollout_func")
def test_a_rollout_func_trains_exactly_or_is_refused_where_trl_would_ignore_it(checkpoint):
    def rollout(prompts, trainer, *_):
        ids = [oracle.encode(trainer.processing_class, prompt)["input_ids"][0].tolist() for prompt in prompts]
        completions = [[row + 1, 7, 2 * row][: 1 + row % 3] for row in range(len(prompts))]
        return {"prompt_ids": ids, "completion_ids": completions, "logprobs": None}

    if Version("0.29") <= RELEASE:
        one_step(checkpoint("llava"), *image_rows(2, 1), extra={"rollout_func": rollout}).assert_exact()
        return
    with pytest.raises(ValueError, match="rollout_func only with use_vllm=True"):
        one_step(checkpoint("llava"), *image_rows(2, 1), extra={"rollout_func": rollout})


@pytest.mark.skipif(not hasattr(trl.GRPOConfig, "vespo_k_pos"), reason="this release has no VESPO")
def test_vespo_on_two_images_with_qwen3_5(checkpoint):
    """On fresh samples VESPO's weights are 1, and so its gradient is DAPO's."""
    one_step(checkpoint("qwen3_5"), *image_rows(2, 2), loss_type="vespo").assert_exact()


def test_a_run_begins_with_its_summary_and_its_path(checkpoint, said):
    model, processor = load(checkpoint("llava"))
    make_trainer(model, processor, image_rows(1)[0]).train()
    weights = sum(weight.numel() for weight in trainable(model).values())
    assert said[0].startswith(f"GRPO on {checkpoint('llava')} (float32), on CPU, with {weights:,} trainable weights")
    assert "runs on the shared path" in said[1]
