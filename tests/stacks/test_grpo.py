"""GRPO on whichever stack is installed. `support/stacks.py` says which of these tests run on which stack."""

import inspect
import json
import shutil
from traceback import walk_stack

import pytest
import torch
import trl
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from fastmm import FastLanguageModel, FastModel, RowError, load_data
from fastmm.patches.online.edits import GRPO
from fastmm.utils import patching
from support import oracle
from support.data import image_rows, picture, text_rows, user
from support.media import frames
from support.runs import Work, config, load, make_trainer, nudge, one_step, trainable

FROZEN = {"finetune_vision_layers": False}


def on_every_release(family):
    return pytest.param(family, marks=pytest.mark.every_release)


@pytest.mark.parametrize("family", [on_every_release("qwen2_5_vl"), "llava", "gemma3", "smolvlm"])
def test_the_update_is_exact_for_0_1_and_3_images_with_lora_on_the_encoder(checkpoint, family):
    one_step(checkpoint(family), *image_rows(0, 1, 3), per_device_train_batch_size=3, temperature=0.8).assert_exact()


@pytest.mark.parametrize("family", ["qwen2_5_vl", on_every_release("llava")])
def test_each_prompt_is_read_once_at_batch_size_one(checkpoint, family):
    step = one_step(checkpoint(family), *image_rows(2, 3), lora=FROZEN, per_device_train_batch_size=1)
    step.assert_exact()
    assert step.work.encoder_calls == 5
    assert [step.work.lengths[length] for length in step.prompt_lengths] == [2, 2]  # the policy, and the reference
    assert any(getattr(module, "gradient_checkpointing", False) for module in step.trainer.model.modules())


def test_a_prompt_longer_than_a_block_of_the_mask(checkpoint, monkeypatch):
    monkeypatch.setattr("fastmm.engine.attention.backend.QUERY_BLOCK", 16)
    one_step(checkpoint("gemma3"), *image_rows(2, 1)).assert_exact()


def test_video_keeps_its_times(checkpoint):
    clip = frames(4, size=(56, 56))
    rows = [{"prompt": [user({"type": "video", "video": clip, "fps": 0.5}, "What?")], "number": 0}]

    def meaning(processor):
        text = processor.apply_chat_template([user({"type": "video"}, "What?")], add_generation_prompt=True)
        inputs = processor(text=[text], videos=[clip], do_sample_frames=False, return_tensors="pt")
        return {**inputs, "second_per_grid_ts": torch.tensor([2 / 0.5])}

    one_step(checkpoint("qwen2_5_vl"), rows, [meaning]).assert_exact()


def test_rows_from_a_file_in_another_layout(checkpoint, tmp_path):
    picture(0).save(tmp_path / "a.png")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"problem": "What?<image>", "images": ["a.png"], "number": 0}))
    one_step(checkpoint("llava"), load_data(tmp_path / "rows.jsonl"), [[user("What?", picture(0))]]).assert_exact()


@pytest.mark.every_release
def test_a_model_given_by_name_trains_every_weight(checkpoint):
    one_step(checkpoint("llava"), *image_rows(2, 3), model=checkpoint("llava")).assert_exact()


@pytest.mark.parametrize("use_vision", [None, False])
def test_text_only_grpo_on_a_vision_model(checkpoint, use_vision):
    rows = text_rows(2)[0]
    meanings = [[user(row["prompt"][0]["content"])] for row in rows]
    step = one_step(checkpoint("qwen2_5_vl"), Dataset.from_list(rows), meanings, use_vision=use_vision)
    step.assert_exact()
    assert step.work.encoder_calls == 0


def test_a_rendered_prompt_with_an_image_column(checkpoint):
    meaning = [user(picture(0), "What?")]
    text = oracle.load_plain(checkpoint("qwen2_5_vl"))[1].apply_chat_template(meaning, add_generation_prompt=True)
    rows = Dataset.from_list([{"prompt": text, "image": picture(0), "number": 0}])
    one_step(checkpoint("qwen2_5_vl"), rows, [meaning]).assert_exact()


@pytest.mark.every_release
def test_a_prompt_that_ends_in_the_assistants_turn_is_continued(checkpoint):
    turns = [user(picture(0), "What?"), {"role": "assistant", "content": [{"type": "text", "text": "It is"}]}]
    options = {"continue_final_message": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    meaning = [lambda processor: processor.apply_chat_template(turns, **options)]
    one_step(checkpoint("llava"), [{"prompt": turns, "number": 0}], meaning).assert_exact()


@pytest.mark.every_release
def test_max_prompt_length_cuts_text_from_the_left_and_never_cuts_an_image(checkpoint, said):
    assert config().max_prompt_length is None
    rows, meanings = text_rows(2)
    cut = [lambda tok, m=m: {"input_ids": oracle.encode(tok, m)["input_ids"][:, -16:]} for m in meanings]
    one_step(checkpoint("llama"), rows, cut, max_prompt_length=16).assert_exact()
    assert sum("loses its beginning" in line for line in said) == 1
    with pytest.raises(RowError, match="max_prompt_length is 16"):
        make_trainer(*load(checkpoint("llava")), image_rows(2)[0], max_prompt_length=16).train()


@pytest.mark.every_release
def test_any_of_the_checkpoints_end_tokens_counts_as_an_ending(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llava"), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(100, 200))}))
    step = one_step(folder, *image_rows(2, 1), generation_kwargs={}, max_completion_length=30)
    step.assert_exact()
    assert step.trainer.state.log_history[0]["completions/clipped_ratio"] == 0


@pytest.mark.every_release
def test_evaluation_two_iterations_and_resuming(checkpoint, tmp_path):
    def trainer():
        settings = {"max_steps": 4, "num_iterations": 2, "learning_rate": 0.1, "beta": 0.1, "output_dir": str(tmp_path)}
        settings |= {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 4}
        settings |= {"save_strategy": "steps", "save_steps": 3}  # partway through a rollout
        rows = image_rows(2, 1, 3)[0]
        return make_trainer(*load(checkpoint("qwen2_5_vl"), **FROZEN), rows, extra={"eval_dataset": rows}, **settings)

    whole, resumed = trainer(), trainer()
    work = Work(whole.model)
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert work.encoder_calls == 6 and sum("eval_loss" in log for log in whole.state.log_history) == 2
    torch.testing.assert_close(trainable(resumed.model), trainable(whole.model))


@pytest.mark.every_release
def test_a_bad_row_is_named_after_a_checkpoint_is_saved(checkpoint, tmp_path):
    rows = image_rows(1, 1)[0]
    rows[1]["images"] = [str(tmp_path / "gone.png")]
    with pytest.raises(RowError, match=r"Row 1.*gone\.png"):
        make_trainer(*load(checkpoint("llava")), rows, max_steps=2, output_dir=str(tmp_path)).train()
    assert (tmp_path / "checkpoint-1" / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("family", ["qwen2_5_vl", "llava", "tied"])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_model_trains_and_merges(checkpoint, tmp_path, family, bits):
    model, processor = FastModel.from_pretrained(checkpoint(family), dtype=torch.float32, load_in_8bit=bits == 8)
    model = FastModel.get_peft_model(model)
    rows, meanings = text_rows(1) if family == "tied" else image_rows(2)
    inputs = oracle.encode(processor, meanings[0])
    inputs = {name: value for name, value in inputs.items() if name != "token_type_ids"}
    before = model(**inputs).logits
    trainer = make_trainer(model, processor, rows, learning_rate=0.3)
    trainer.train()
    model.save_pretrained_merged(tmp_path, processor)
    after, merged = model(**inputs).logits, oracle.load_plain(tmp_path)[0](**inputs).logits
    assert trainer.fastmm.policy.path == "shared" and (merged - after).norm() < 0.05 * (after - before).norm()


def test_a_tokenizer_from_fast_language_model(checkpoint):
    model, tokenizer = FastLanguageModel.from_pretrained(checkpoint("llama"), dtype=torch.float32, load_in_4bit=False)
    model = FastLanguageModel.get_peft_model(model)
    nudge(model, 1)
    one_step(checkpoint("llama"), *text_rows(2), model=model, processor=tokenizer, warmup_ratio=0.0).assert_exact()


@given(batch=st.integers(1, 9), steps=st.integers(1, 5), group=st.integers(2, 9))
def test_a_generation_batch_is_raised_to_the_next_multiple_of_the_group(batch, steps, group):
    args = config(per_device_train_batch_size=batch, gradient_accumulation_steps=steps, num_generations=group)
    assert args.generation_batch_size == next(size for size in range(batch * steps, 99) if size % group == 0)
    assert args.per_device_train_batch_size <= batch


@pytest.mark.parametrize("given", [{"generation_batch_size": 6}, {"steps_per_generation": 3}])
def test_an_explicit_generation_batch_is_raised_with_a_notice(said, given):
    args = config(**given)
    assert (args.generation_batch_size, args.per_device_train_batch_size) == (8, 2) and "raised to 8" in said[0]


@pytest.mark.every_release
def test_under_a_technique_that_rules_the_engine_out_text_runs_as_stock(checkpoint, monkeypatch, said):
    monkeypatch.setenv("PARALLELISM_CONFIG_TP_SIZE", "2")  # which accelerate reads only if a launcher says so
    with pytest.raises(patching.PatchError, match=r"under tensor.*cannot take rows with image.*FSDP2"):
        make_trainer(*load(checkpoint("qwen2_5_vl")), image_rows(1)[0])
    trainer = make_trainer(*load(checkpoint("llama")), Dataset.from_list(text_rows(1)[0]))
    assert trainer.train().global_step == 1 and not hasattr(trainer, "fastmm")
    assert sum("It runs as stock TRL" in line for line in said) == 1


@pytest.mark.every_release
def test_every_edit_is_in_effect_and_listed():
    listed = [change for change in patching.changes() if ".GRPOTrainer." in change.target]
    assert {change.status for change in listed} == {"applied"} and len(listed) > len(GRPO.wrapped) + 3
    assert all(patching.is_applied(trl.GRPOTrainer, name) for name in GRPO.wrapped)
    assert any("sample through the engine" in change.reason.lower() for change in listed)


@pytest.mark.every_release
def test_a_subclass_passes_the_samples_on_as_it_would_images_and_trl_processes_none(checkpoint, monkeypatch, said):
    parameters = inspect.signature(trl.GRPOTrainer._get_per_token_logps_and_entropies).parameters
    carrier, scored = "images" if "images" in parameters else "pixel_values", []

    class Mine(trl.GRPOTrainer):
        def _score(self, batch):
            ids, mask = (torch.cat([batch[f"prompt_{n}"], batch[f"completion_{n}"]], 1) for n in ("ids", "mask"))
            columns = batch["completion_ids"].shape[1]
            with torch.no_grad():
                result = self._get_per_token_logps_and_entropies(
                    self.model, ids, mask, columns, **{carrier: batch[carrier]}
                )
            scored.append(len(result[0]))

        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            self._score(batch)
            return batch

        def _compute_loss(self, model, inputs):
            self._score(inputs)
            return super()._compute_loss(model, inputs)

    def reward(images, **columns):
        assert [len(own) for own in images] == [2] * 4 and not any(name.startswith("fastmm") for name in columns)
        return [0.0, 1.0, 2.0, 3.0]

    model, processor = load(checkpoint("llava"))
    image_processor, callers = type(processor.image_processor), set()
    own_call = image_processor.__call__

    def watched(*args, **kwargs):
        callers.add(any(frame.f_globals["__name__"].startswith("fastmm.prompts") for frame, _ in walk_stack(None)))
        return own_call(*args, **kwargs)

    monkeypatch.setattr(image_processor, "__call__", watched)
    make_trainer(model, processor, image_rows(2)[0], trainer_class=Mine, extra={"reward_funcs": reward}).train()
    assert scored == [4, 2, 2] and callers == {True} and not any("TRL's own code" in line for line in said)
