"""Each sign of a run that does not learn gets its own explanation, once, within five steps."""

import re

import pytest
import torch
import transformers

from fastmm import FastModel
from fastmm.engine.generation import kv_cache
from support.data import image_rows, text_rows
from support.media import frames, tone, write_video
from support.runs import Reward, load, make_trainer, trainable

SIGNS = {
    "zero variance": "every completion got the same reward",
    "collapse": "has stopped exploring",
    "empty": "completions are empty",
    "truncated": "were cut at",
    "lowered": "video was lowered",
    "no gradient": "no trainable weight got a gradient",
    "mismatch": "disagree about the same tokens",
    "no rewards": "so it has no effect",
}


def signs(said):
    return sorted(sign for sign, words in SIGNS.items() for line in said if words in line)


def end_with(model, processor, bias):
    """Raise the end token's logit, as the weights of a trained, or of a broken, checkpoint would."""
    head = model.get_output_embeddings()
    is_end = torch.arange(head.out_features) == getattr(processor, "tokenizer", processor).eos_token_id
    head.bias = torch.nn.Parameter(bias * is_end, requires_grad=False)


def run(model, processor, rows, said, *, ends=4.5, steps=8, **settings):
    """Returns what had been said by the end of step five."""
    end_with(model, processor, ends)
    by_step = {}

    class Listen(transformers.TrainerCallback):
        def on_log(self, args, state, *_, **__):
            by_step.setdefault(state.global_step, list(said))

    settings = {
        "max_steps": steps,
        "learning_rate": 1e-3,
        "max_completion_length": 24,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 1,
        **settings,
    }
    trainer = make_trainer(model, processor, rows, **settings)
    trainer.add_callback(Listen)
    trainer.train()
    assert signs(by_step[min(5, steps)]) == signs(said)
    return "\n".join(said)


@pytest.fixture(scope="module")
def film_rows(tmp_path_factory):
    film = write_video(tmp_path_factory.mktemp("media") / "a.mp4", frames(32, size=(224, 224)), sound=tone(8))
    return [{"prompt": [{"role": "user", "content": "What happens?"}], "video": film, "number": 0}]


@pytest.fixture
def omni(checkpoint):
    return load(checkpoint("qwen2_5_omni"), finetune_vision_layers=False)


def test_a_healthy_omni_run_prints_no_diagnosis(omni, film_rows, said):
    run(*omni, film_rows, said, use_audio_in_video=True, loss_type="grpo")  # whose loss is 0 while it learns
    assert len(said) == 2 and said[0].startswith("GRPO on") and "shared path" in said[1]


def test_too_many_video_tokens(omni, film_rows, said):
    omni[0].config.text_config.max_position_embeddings = 500
    text = run(*omni, film_rows, said, use_audio_in_video=True)
    assert signs(said) == ["lowered"] and "lowered from 16 frames of 336x336" in text
    assert re.search(r"\(\d+ video, 200 audio, \d+ text\).*context of 500 leaves 476.*video_max_frames", text)


def test_a_checkpoint_that_ends_at_once(omni, film_rows, said):
    text = run(*omni, film_rows, said, ends=50.0, use_audio_in_video=True)
    assert signs(said) == ["empty"]
    assert "1152 video" in text and "checkpoint or its chat template" in text


def test_empty_completions_after_a_prompt_that_fills_the_context(omni, film_rows, said):
    omni[0].config.text_config.max_position_embeddings = 1450
    text = run(*omni, film_rows, said, ends=50.0, use_audio_in_video=True)
    assert signs(said) == ["empty"]
    assert "all but fills the context of 1450. Lower video_max_frames" in text and "chat template" not in text


def never(completions, **_):
    return [0.0] * len(completions)


def test_a_reward_that_never_fires(omni, film_rows, said):
    text = run(*omni, film_rows, said, use_audio_in_video=True, extra={"reward_funcs": never})
    assert signs(said) == ["zero variance"]
    assert "'never' always returns 0" in text and "One completion was" in text


def test_one_constant_reward_beside_one_that_varies_is_healthy(checkpoint, said):
    run(*load(checkpoint("llama")), text_rows(3)[0], said, extra={"reward_funcs": [never, Reward()]})
    assert signs(said) == []


@pytest.mark.parametrize("masked", [False, True])
def test_completions_cut_at_the_limit(checkpoint, said, masked):
    text = run(
        *load(checkpoint("llama")),
        text_rows(3)[0],
        said,
        ends=-50.0,
        max_completion_length=5,
        mask_truncated_completions=masked,
    )
    assert signs(said) == ["truncated"]
    assert "20 of the last 20 completions were cut at max_completion_length=5" in text
    assert ("mask_truncated_completions=True leaves nothing" in text) == masked


@pytest.mark.parametrize(("final", "expected"), [(0.0, ["collapse"]), (1.0, [])])
def test_a_policy_that_repeats_itself_is_a_sign_only_if_its_rewards_are_low(checkpoint, said, final, expected):
    model, tokenizer = load(checkpoint("llama"))
    head, favourite = model.get_output_embeddings(), tokenizer("a", add_special_tokens=False)["input_ids"][0]
    head.bias = torch.nn.Parameter(torch.zeros(head.out_features), requires_grad=False)

    class Collapse(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            head.bias[favourite] = 50

    def reward(completions, **_):
        return [final if reply[0]["content"] == "aa" else float(at % 2) for at, reply in enumerate(completions)]

    settings = {"max_completion_length": 2, "generation_kwargs": {"min_new_tokens": 2}, "max_steps": 12}
    settings |= {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    trainer = make_trainer(model, tokenizer, text_rows(4)[0], extra={"reward_funcs": reward}, **settings)
    trainer.add_callback(Collapse)
    trainer.train()
    assert signs(said) == expected
    assert not expected or "in 18 of the last 20 groups all completions were the same" in "".join(said)


def test_diagnose_false_is_silent(checkpoint, said):
    run(*load(checkpoint("llama")), text_rows(3)[0], said, ends=50.0, diagnose=False)
    assert signs(said) == []


def nothing(completions, **_):
    return [None] * len(completions)


async def forgetful(**_):
    pass


@pytest.mark.parametrize(
    "reward",
    [
        forgetful,
        lambda **_: None,
        lambda **_: [1.0],
        lambda **_: ["good"] * 4,
        lambda **_: [float("inf")] * 4,
    ],
)
def test_an_unusable_reward_is_an_error_that_names_the_function(checkpoint, reward):
    with pytest.raises(ValueError, match=f"reward function '{reward.__name__}'"):
        make_trainer(*load(checkpoint("llama")), text_rows(1)[0], extra={"reward_funcs": reward}).train()


@pytest.mark.parametrize("others", [[], [Reward()]])
def test_a_function_that_applies_to_no_row_is_only_a_warning(checkpoint, said, others):
    text = run(*load(checkpoint("llama")), text_rows(2)[0], said, steps=5, extra={"reward_funcs": [nothing, *others]})
    assert signs(said) == ["no rewards"] and "'nothing' has returned None or NaN for all 20" in text


def test_a_weight_that_is_not_finite_is_named(checkpoint):
    model, processor = load(checkpoint("llava"))
    model.get_base_model().model.language_model.norm.weight.data[3] = torch.nan
    with pytest.raises(FloatingPointError, match=r"weight model\.language_model\.norm\.weight holds NaN"):
        make_trainer(model, processor, image_rows(1)[0], diagnose=False).train()


@pytest.mark.parametrize("moment", ["first use", "own loop", "generate"])
def test_an_overflow_in_fp16_names_the_module_and_the_dtype(checkpoint, moment):
    model, tokenizer = FastModel.from_pretrained(checkpoint("llama"), dtype=torch.float16, load_in_4bit=False)
    layer = model.model.layers[1].mlp.up_proj
    extra = {"generation_kwargs": {"no_repeat_ngram_size": 3}} if moment == "generate" else {}
    trainer = make_trainer(
        FastModel.get_peft_model(model, target_modules=["q_proj"]), tokenizer, text_rows(1)[0], **extra
    )
    if moment != "first use":
        trainer.train()
    layer.weight.data.fill_(60_000)
    with pytest.raises(FloatingPointError, match=r"output of model\.layers\.1\.mlp\.up_proj.*torch\.bfloat16"):
        trainer.train()


def test_a_gradient_that_is_not_finite_is_never_applied(checkpoint):
    model, tokenizer = load(checkpoint("llama"))
    before = trainable(model)
    name = next(iter(before))
    model.get_parameter(name).register_hook(lambda grad: grad * torch.nan)
    with pytest.raises(FloatingPointError, match=re.escape(name)):
        make_trainer(model, tokenizer, text_rows(1)[0], diagnose=False).train()
    torch.testing.assert_close(trainable(model), before, rtol=0, atol=0)


@pytest.mark.parametrize("checkpointing", [True, False])
def test_lora_on_an_encoder_that_no_row_uses(checkpoint, said, checkpointing):
    model, processor = load(
        checkpoint("llava"), finetune_language_layers=False, use_gradient_checkpointing=checkpointing
    )
    text = run(model, processor, text_rows(2)[0], said)
    assert signs(said) == ["no gradient"] and "model.vision_tower (24 tensors)" in text


def test_sampled_and_scored_log_probs_that_disagree(checkpoint, said, monkeypatch):
    remove = kv_cache.KVCache.remove

    def lose_the_place(self, *args):  # a fault that the first-use check, with its one row, cannot see
        remove(self, *args)
        self._positions = self._positions + 100

    monkeypatch.setattr(kv_cache.KVCache, "remove", lose_the_place)
    text = run(*load(checkpoint("qwen2_5_vl")), image_rows(1)[0], said)
    assert signs(said) == ["mismatch"] and re.search(r"by \d\.\d\d nats on average", text)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_iterations": 2, "learning_rate": 0.5},
        {"temperature": 0.7, "top_k": 40, "generation_kwargs": {"no_repeat_ngram_size": 2}},
    ],
)
def test_off_policy_steps_and_filters_are_no_disagreement(checkpoint, said, settings):
    run(*load(checkpoint("llama")), text_rows(3)[0], said, **settings)
    assert "mismatch" not in signs(said)
