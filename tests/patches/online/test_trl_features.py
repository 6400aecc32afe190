"""What TRL offers around the loss keeps working."""

import copy

import pytest
import torch
import transformers
from datasets import Dataset
from trl import GRPOTrainer, chat_template_utils

from fastmm import FastLanguageModel, RowError
from support import oracle
from support.data import image_rows, picture, user
from support.runs import Reward, Work, load, make_trainer, one_step


@pytest.mark.parametrize("kind", ["arrow", "iterable"])
def test_hugging_face_datasets(checkpoint, kind):
    rows, meanings = image_rows(2, 1, 3)
    data = Dataset.from_list(rows)
    one_step(checkpoint("qwen2_5_vl"), data if kind == "arrow" else data.to_iterable_dataset(), meanings).assert_exact()


def own_rollouts(cut=0):
    def rollout(prompts, trainer):
        ids = [oracle.encode(trainer.processing_class, prompt)["input_ids"][0, cut:].tolist() for prompt in prompts]
        completions = [[row + 1, 7, 2 * row][: 1 + row % 3] for row in range(len(prompts))]
        return {"prompt_ids": ids, "completion_ids": completions, "logprobs": None}

    return {"rollout_func": rollout}


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_a_rollout_func_is_scored_with_its_rows_images(checkpoint, family):
    one_step(checkpoint(family), *image_rows(2, 0, 1), extra=own_rollouts()).assert_exact()


def test_a_rollout_func_that_cuts_through_an_image_is_refused(checkpoint):
    with pytest.raises(RowError, match=r"hold 13 image tokens.* need 16"):
        make_trainer(*load(checkpoint("llava")), image_rows(1)[0], extra=own_rollouts(cut=10)).train()


def test_a_reward_model_and_an_async_reward(checkpoint):
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(checkpoint("llama"), num_labels=1)

    async def later(completions, images, **_):
        return [float(len(row)) for row in images]

    trainer = make_trainer(*load(checkpoint("llava")), image_rows(2)[0], extra={"reward_funcs": [judge, later]})
    trainer.train()
    log = trainer.state.log_history[0]
    assert log["rewards/later/mean"] == 2 and log["rewards/llama/std"] > 0 and log["grad_norm"] > 0


def test_an_environment_adds_its_observation_to_the_rows_images(checkpoint):
    class Room:
        def reset(self, **_):
            return [{"type": "image", "image": picture(9)}, {"type": "text", "text": "Look."}]

        def wait(self) -> str:
            """Do nothing."""
            return "done"

    model, processor = load(checkpoint("qwen3_vl"))
    processor.chat_template = chat_template_utils.qwen3_vl_chat_template
    trainer = make_trainer(model, processor, image_rows(2)[0], extra={"environment_factory": Room})
    trainer.train()
    (prompt,) = set(trainer.fastmm.rollout.prompts)
    assert len(prompt.media["image_grid_thw"]) == 3 and "Look." in processor.decode(prompt.ids)
    assert trainer.fastmm.policy.path == "shared" and trainer.state.log_history[0]["grad_norm"] > 0


def test_vllm_is_given_each_rows_ids_and_images(checkpoint):
    rows, meanings = image_rows(2)
    model, processor = load(checkpoint("llava"))
    trainer = make_trainer(model, processor, rows, vllm_importance_sampling_correction=False)
    asked = {}

    class Server:
        def generate(self, **request):
            asked.update(request)
            return None, [[5], [6, 7], [8], [9]], [[[0.0]], [[0.0], [0.0]], [[0.0]], [[0.0]]], None, None

        def sleep(self):
            pass

    trainer.use_vllm, trainer.vllm_generation, trainer._last_loaded_step = True, Server(), 0
    trainer.train()
    assert asked["images"] == [rows[0]["images"]] * 4
    assert asked["prompts"] == oracle.encode(processor, meanings[0])["input_ids"].tolist() * 4
    assert trainer.fastmm.policy.path == "shared" and trainer.state.log_history[0]["grad_norm"] > 0


def test_rewards_see_the_images_in_the_prompt(checkpoint):
    rows, meanings = image_rows(2)
    trainer = make_trainer(*load(checkpoint("llava")), rows)
    trainer.train()
    assert trainer.reward_funcs[0].prompts == meanings * 4


def test_use_vision_false_trains_on_the_text_and_says_so_once(checkpoint, said):
    rows, _ = image_rows(2, 1)
    step = one_step(checkpoint("qwen2_5_vl"), rows, [row["prompt"] for row in rows], use_vision=False)
    step.assert_exact()
    assert step.work.encoder_calls == 0 and sum("use_vision=False" in line for line in said) == 1


def test_a_tokenizer_alone_refuses_media_unless_told_to_drop_them(checkpoint):
    rows, _ = image_rows(1)
    model, tokenizer = FastLanguageModel.from_pretrained(checkpoint("gemma3"), load_in_4bit=False, dtype=torch.float32)
    model = FastLanguageModel.get_peft_model(model)
    with pytest.raises(ValueError, match="needs a multimodal processor"):
        make_trainer(model, tokenizer, rows, use_vision=True)
    with pytest.raises(RowError, match="use_vision=False"):
        make_trainer(model, tokenizer, rows).train()
    one_step(
        checkpoint("gemma3"), rows, [rows[0]["prompt"]], model=model, processor=tokenizer, use_vision=False
    ).assert_exact()


def test_a_template_that_drops_images_is_refused(checkpoint):
    model, processor = load(checkpoint("qwen2_5_vl"))
    processor.chat_template = "{% for m in messages %}{{ m.role }}{% endfor %}"
    with pytest.raises(RowError, match="placeholder"):
        make_trainer(model, processor, [{"prompt": [user(picture(0), "?")], "number": 0}]).train()


def test_one_prompts_graph_is_alive_at_a_time(checkpoint):
    model, processor = load(checkpoint("llava"))
    alive = []

    class Watching(GRPOTrainer):
        def training_step(self, *args):
            loss = super().training_step(*args)
            alive.append(len(self.fastmm.policy.engine.kept))
            return loss

    make_trainer(
        model, processor, image_rows(1, 2, 3)[0], trainer_class=Watching, gradient_accumulation_steps=6
    ).train()
    assert alive == [1, 0] * 3


def test_a_run_interrupted_inside_a_group_starts_clean(checkpoint):
    class Interrupt(transformers.TrainerCallback):
        def on_substep_end(self, *args, **kwargs):
            raise KeyboardInterrupt

    model, processor = load(checkpoint("llava"))
    trainer = make_trainer(model, processor, image_rows(1)[0], extra={"callbacks": [Interrupt]})
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert trainer.fastmm.policy.engine.kept
    trainer.remove_callback(Interrupt)
    trainer.train()
    assert len(trainer.reward_funcs[0].seen) == 8 and not trainer.fastmm.policy.engine.kept


def test_dropout_is_announced(checkpoint, said):
    make_trainer(*load(checkpoint("llava"), lora_dropout=0.1), image_rows(1)[0]).train()
    assert sum("one dropout mask" in line for line in said) == 1


def test_the_model_is_ordinary_again_after_training(checkpoint):
    model, processor = load(checkpoint("qwen3_5"))
    rows, meanings = image_rows(2)
    twin, inputs = copy.deepcopy(model), oracle.encode(processor, meanings[0])
    trainer = make_trainer(model, processor, rows, learning_rate=0.0, extra={"reward_funcs": Reward()})
    work = Work(model)
    trainer.train()
    calls = work.encoder_calls
    after, fresh = (m.eval().generate(**inputs, max_new_tokens=5, do_sample=False) for m in (model, twin))
    assert torch.equal(after, fresh) and work.encoder_calls == calls + 1
    assert "fastmm" not in model.config.to_json_string()
