"""What is trained, scored and served is one input. Expected values come from plain transformers on the export."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image
from transformers.video_processing_utils import BaseVideoProcessor
from transformers.video_utils import load_video
from trl import SFTConfig, SFTTrainer

import fastmm
from fastmm import FastModel, VisionDataCollator
from fastmm.__main__ import main
from fastmm.engine.engine import Engine
from support import oracle
from support.data import user
from support.media import write_video
from support.runs import make_trainer, nudge

FAMILIES = ["qwen2_5_vl", "qwen3_vl", "smolvlm"]
OPENING = "{% if enable_thinking is not defined or enable_thinking %}<think>{% endif %}{{ mood or '' }}"
CHOICES = {
    "chat_template_kwargs": [None, {"enable_thinking": False}, {"mood": "it's \"%}\n é", "enable_thinking": True}],
    "video_fps": [None, 0.7, 3],
    "video_max_frames": [None, 6],
    "video_max_pixels": [None, 70 * 70],
    "use_vision": [None, None, None, False],
}
LOADING = {"max_pixels": [None, 90 * 90], "max_seq_length": [None, 1500]}


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    """A photograph and a film of noise, in which any other filter or frame shows."""
    folder, generator = tmp_path_factory.mktemp("media"), np.random.default_rng(0)
    Image.fromarray(generator.integers(0, 256, (1000, 1300, 3), np.uint8)).save(folder / "photo.jpg")
    write_video(folder / "film.mp4", generator.integers(0, 256, (97, 120, 160, 3), np.uint8), fps=30)
    return folder


@pytest.fixture(autouse=True)
def transformers_decodes_with_pyav(monkeypatch):
    def fetch(self, source, sample_indices_fn=None):
        if isinstance(source, list):
            return list(zip(*(fetch(self, item, sample_indices_fn) for item in source), strict=True))
        return load_video(source, backend="pyav", sample_indices_fn=sample_indices_fn)

    monkeypatch.setattr(BaseVideoProcessor, "fetch_videos", fetch)


@pytest.fixture
def sampled(monkeypatch):
    """The prompts that have gone to the engine."""
    prompts, generate = [], Engine.generate

    def spy(engine, rows, *args, **options):
        prompts.extend(dict.fromkeys(getattr(row, "prompt", row) for row in rows))
        return generate(engine, rows, *args, **options)

    monkeypatch.setattr(Engine, "generate", spy)
    return prompts


def with_options_in_its_template(source, folder):
    template = Path(shutil.copytree(source, folder), "chat_template.jinja")
    template.write_text(template.read_text().replace("assistant: ", f"assistant: {OPENING}"))
    assert OPENING in template.read_text()
    return folder


def assert_same(prompt, expected):
    found = prompt.inputs(torch.device("cpu"), torch.float32)
    for name in expected.keys() - {"attention_mask"}:
        torch.testing.assert_close(torch.as_tensor(found[name]), torch.as_tensor(expected[name]), rtol=0, atol=1e-6)


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.release) for seed in range(6, 45))])
def test_training_eval_and_plain_transformers_on_the_export_get_one_prompt(checkpoint, media, tmp_path, sampled, seed):
    generator = random.Random(seed)
    settings, loading = ({name: generator.choice(own) for name, own in table.items()} for table in (CHOICES, LOADING))
    base = with_options_in_its_template(checkpoint(FAMILIES[seed % 3]), tmp_path / "base")
    records = [{"image": "photo.jpg"}, {"video": "film.mp4"}, {}]
    data = media / f"rows{seed}.jsonl"
    data.write_text("\n".join(json.dumps({"prompt": "What?", "answer": 1, "number": 0, **row}) for row in records))

    model, processor = FastModel.from_pretrained(base, dtype=torch.float32, load_in_4bit=False, **loading)
    model = FastModel.get_peft_model(model, r=2, finetune_vision_layers=False)
    sizes = {"num_generations": 2, "gradient_accumulation_steps": 3, "max_completion_length": 2}
    trainer = make_trainer(model, processor, fastmm.load_data(data), **sizes, **settings)
    trainer.train()
    nudge(model, 0)
    trainer.save_model(tmp_path / "run")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "served")]) == 0
    for folder in ("run", "served"):
        assert main(["eval", "--model", str(tmp_path / folder), "--data", str(data), "--reward", "number"]) == 0

    plain = tf.AutoProcessor.from_pretrained(tmp_path / "served")
    parts = [[{"type": kind, kind: str(media / name)} for kind, name in row.items()] for row in records]
    expected = [oracle.encode(plain, [user(*own * (settings["use_vision"] is None), "What?")]) for own in parts]
    assert len(sampled) == 3 * len(expected)
    for prompt, inputs in zip(sampled, expected * 3, strict=True):
        assert_same(prompt, inputs)
    report = fastmm.check(data, tmp_path / "run")
    assert report.tokens["total"][1] == max(inputs["input_ids"].shape[1] for inputs in expected)
    if settings["chat_template_kwargs"]:
        given = tf.AutoProcessor.from_pretrained(base)
        assert_same(sampled[2], oracle.encode(given, [user("What?")], **settings["chat_template_kwargs"]))


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_a_video_that_the_budget_lowers_is_served_as_it_was_trained(checkpoint, tmp_path, sampled, said, family):
    model, processor = FastModel.from_pretrained(checkpoint(family), load_in_4bit=False, max_seq_length=300)
    processor.video_processor.size = type(processor.video_processor.size)(shortest_edge=3136, longest_edge=10**8)
    noise = np.random.default_rng(0).integers(0, 256, (80, 224, 320, 3), np.uint8)
    conversation = [user({"type": "video", "video": write_video(tmp_path / "long.mp4", noise)}, "?")]
    model = FastModel.get_peft_model(model, r=2, finetune_vision_layers=False)
    make_trainer(model, processor, [{"prompt": conversation, "number": 0}], max_completion_length=2).train()
    nudge(model, 0)
    model.save_pretrained_merged(tmp_path / "served")
    assert_same(sampled[0], oracle.encode(tf.AutoProcessor.from_pretrained(tmp_path / "served"), conversation))
    assert len(sampled[0]) <= model.max_seq_length
    assert any("was lowered" in line for line in said)


def test_with_no_setting_a_video_has_the_checkpoints_own_frames(checkpoint, media, sampled):
    model, processor = FastModel.from_pretrained(checkpoint("smolvlm"), load_in_4bit=False)
    vars(processor.video_processor).update(fps=1, num_frames=64)  # as SmolVLM2 is published
    conversation = [user({"type": "video", "video": str(media / "film.mp4")}, "?")]
    fastmm.generate(model, processor, [{"prompt": conversation}], max_new_tokens=1)
    assert sampled[0].parts[0].medium.indices == (0, 48, 96)
    assert_same(sampled[0], oracle.encode(processor, conversation))


def test_a_run_on_pictures_leaves_the_exports_video_processor_alone(checkpoint, tmp_path):
    model, processor = FastModel.from_pretrained(checkpoint("qwen2_5_vl"), load_in_4bit=False)
    model = FastModel.get_peft_model(model, r=2)
    make_trainer(model, processor, [{"prompt": [user("?")], "number": 0}], max_completion_length=2).train()
    nudge(model, 0)
    model.save_pretrained_merged(tmp_path / "served")
    assert not tf.AutoProcessor.from_pretrained(tmp_path / "served").video_processor.do_sample_frames


def test_a_model_that_has_had_video_is_exported_for_it_after_any_further_run(checkpoint, media, tmp_path):
    model, processor = FastModel.from_pretrained(checkpoint("qwen2_5_vl"), load_in_4bit=False)
    model, film = FastModel.get_peft_model(model, r=2), {"prompt": "?", "answer": "a", "video": str(media / "film.mp4")}
    args = SFTConfig(tmp_path / "out", max_steps=1, report_to="none", bf16=False, dataloader_num_workers=1)
    SFTTrainer(model, args, VisionDataCollator(model, processor), [film], processing_class=processor).train()
    make_trainer(model, processor, [{"prompt": [user("?")]}])
    nudge(model, 0)
    model.save_pretrained_merged(tmp_path / "served")
    assert tf.AutoProcessor.from_pretrained(tmp_path / "served").video_processor.fps == 2


def test_a_warm_ups_settings_hold_for_generate_and_for_the_next_run(checkpoint, media, tmp_path, sampled):
    base = with_options_in_its_template(checkpoint("qwen2_5_vl"), tmp_path / "base")
    model, processor = FastModel.from_pretrained(base, load_in_4bit=False)
    model = FastModel.get_peft_model(model, r=2)
    collator = VisionDataCollator(model, processor, chat_template_kwargs={"mood": "calm"}, video_fps=1.3, resize=56)
    film, photo = (
        {"prompt": [user("?")], "answer": "a", "number": 0, kind: str(media / name)}
        for kind, name in [("video", "film.mp4"), ("image", "photo.jpg")]
    )
    args = SFTConfig(tmp_path / "out", max_steps=1, report_to="none", bf16=False, save_strategy="no", disable_tqdm=True)
    SFTTrainer(model, args, collator, [film], processing_class=processor).save_model(tmp_path / "warm")

    model, processor = FastModel.from_pretrained(tmp_path / "warm")
    fastmm.generate(model, processor, [film, photo], max_new_tokens=1)
    make_trainer(model, processor, [film], max_completion_length=2).train()
    fastmm.generate(model, processor, [film], max_new_tokens=1, video_fps=2, chat_template_kwargs={"mood": "glad"})
    assert torch.equal(sampled[0].media["pixel_values_videos"], collator([film])["pixel_values_videos"])
    assert torch.equal(sampled[1].media["pixel_values"], collator([photo])["pixel_values"])
    assert [processor.decode(prompt.ids[-4:]) for prompt in sampled] == ["calm", "calm", "calm", "glad"]
    assert [len(sampled[place].parts[0].medium.frames) for place in (0, 2, 3)] == [4, 4, 6]


def test_an_export_lets_a_later_run_and_a_caller_choose_again(checkpoint, media, tmp_path, sampled):
    base = with_options_in_its_template(checkpoint("qwen3_vl"), tmp_path / "base")
    model, processor = FastModel.from_pretrained(base, load_in_4bit=False)
    model = FastModel.get_peft_model(model, r=2)
    make_trainer(
        model, processor, [{"prompt": "?"}], video_max_frames=2, chat_template_kwargs={"enable_thinking": False}
    )
    nudge(model, 0)
    model.save_pretrained_merged(tmp_path / "served")
    assert processor.chat_template == tf.AutoProcessor.from_pretrained(base).chat_template

    plain = tf.AutoProcessor.from_pretrained(tmp_path / "served")
    assert plain.apply_chat_template([user("?")], add_generation_prompt=True, enable_thinking=True).endswith("<think>")
    row = {"prompt": [user("?")], "video": str(media / "film.mp4")}
    fastmm.generate(*FastModel.from_pretrained(tmp_path / "served"), [row], max_new_tokens=1, video_max_frames=64)
    assert len(sampled[0].parts[0].medium.frames) == 6
