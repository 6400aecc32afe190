"""What is particular to `DistillationTrainer`: its teachers, and the hint."""

import json

import pytest
import torch
import trl
from peft import LoraConfig
from torch.utils._python_dispatch import TorchDispatchMode

from fastmm import FastModel, RowError, load_data
from fastmm.kernels.logprobs import tile_shape
from support import oracle
from support.data import image_rows, picture, text_rows, user
from support.runs import Work, load
from support.trainers import answered, config, make_trainer, other_model, second_step


@pytest.mark.parametrize("settings", [{"beta": 0.0}, {"beta": 0.3}, {"temperature": 1.7}], ids=str)
def test_each_divergence(checkpoint, settings):
    second_step("distill", checkpoint("gemma3"), *image_rows(2, 0, 3, 1), **settings).assert_exact_and_read_once()


def test_each_of_several_teachers_reads_its_own_rows(checkpoint):
    """The rows' tokens are the same, so only their pictures tell them apart."""
    folder = checkpoint("llava")
    rows = [{"prompt": [user(picture(at), "What?")], "teacher_id": "abba"[at], "number": at} for at in range(4)]
    extra = {"teacher_model": {"a": other_model(folder), "b": other_model(folder)}}
    second_step("distill", folder, rows, [row["prompt"] for row in rows], extra=extra).assert_exact_and_read_once()


def test_a_quantised_teacher_gives_the_loss_of_its_own_forward(checkpoint):
    folder, (rows, meanings) = checkpoint("qwen3_vl"), image_rows(2, 1)
    teacher, _ = FastModel.from_pretrained(folder, dtype=torch.float32, load_in_4bit=True)
    model, processor = load(folder)
    trainer = make_trainer("distill", model, processor, rows, extra={"teacher_model": teacher, "eval_dataset": rows})
    loss = trainer.evaluate()["eval_loss"]
    divergences = []
    for meaning, completion in zip(meanings, trainer.fastmm.rollout.completions, strict=True):
        row = oracle.encode(processor, meaning), completion.tokens
        student, taught = (oracle.row_distributions(own, *row).detach() for own in (model, teacher))
        divergences.append((student.exp() * (student - taught)).sum(-1))
    assert loss == pytest.approx(float(torch.cat(divergences).mean()), rel=1e-3) and loss > 1e-3
    assert trainer.fastmm.policy_of(teacher).path == "shared"


def test_a_teacher_with_another_encoder_runs_its_own_once_for_each_picture(checkpoint):
    folder = checkpoint("llava")
    teacher = other_model(folder)
    with torch.no_grad():
        teacher.model.multi_modal_projector.linear_1.weight.mul_(2)
    model, processor = load(folder, finetune_vision_layers=False)
    students, teachers = Work(model), Work(teacher)
    make_trainer("distill", model, processor, image_rows(2, 0, 3, 1)[0], extra={"teacher_model": teacher}).train()
    assert students.encoder_calls == teachers.encoder_calls == 6


class Largest(TorchDispatchMode):
    """Notes the most tokens for which any tensor has held a whole vocabulary, and the widest tile of the loss."""

    def __init__(self, vocabulary):
        super().__init__()
        self.vocabulary, self.tokens, self.columns = vocabulary, 0, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **kwargs or {})
        if torch.is_tensor(output) and output.ndim and output.shape[-1] == self.vocabulary and not operator.is_view:
            self.tokens = max(self.tokens, output.shape[:-1].numel())
        if operator is torch.ops.aten.exp.default and output.ndim == 2:
            self.columns = max(self.columns, output.shape[1])
        return output


def test_no_models_logits_are_ever_held_whole(checkpoint):
    model, tokenizer = FastModel.from_pretrained(checkpoint("llama"), dtype=torch.float32, load_in_4bit=False)
    teacher = other_model(checkpoint("llama"))
    for own in (model, teacher):
        own.resize_token_embeddings(70_001, mean_resizing=False)
    model = FastModel.get_peft_model(model, r=4)
    settings = {"max_steps": 1, "max_completion_length": 8, "generation_kwargs": {"min_new_tokens": 8}}
    trainer = make_trainer("distill", model, tokenizer, text_rows(4)[0], extra={"teacher_model": teacher}, **settings)
    largest, loss = Largest(70_001), trainer.compute_loss

    def watched(*args, **kwargs):
        with largest:
            return loss(*args, **kwargs)

    trainer.compute_loss = watched
    assert trainer.train().training_loss > 0 and 0 < largest.tokens <= 2  # a prefill's last token, for two prompts
    assert largest.columns == tile_shape(torch.device("cpu"))[1] < trl.kernels.chunked_divergence.VOCAB_CHUNK_SIZE


def test_the_teacher_with_a_hint_keeps_the_head_that_training_began_with(checkpoint):
    step = second_step("hint", checkpoint("llava"), *image_rows(2, 0, 1, 1), lora={"modules_to_save": ["lm_head"]})
    step.assert_exact_and_read_once()


def prompts_of(trainer):
    """The text of the first row's prompt for the student and for the teacher, and how many pictures each has."""
    trainer.train()
    rollout = trainer.fastmm.rollout
    prompts = rollout.samples[0].prompt, rollout.hinted[0].prompt
    return [(trainer.fastmm.trl.tokenizer.decode(prompt.ids), len(prompt.parts)) for prompt in prompts]


def test_only_the_teacher_sees_the_hint_and_its_pictures_and_a_value_stays_text(checkpoint, tmp_path):
    picture(0).save(tmp_path / "crop.png")
    row = {"question": "What?", "answer": "{number} <video>", "teacher_images": ["crop.png"]}
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 4)
    trainer = make_trainer("hint", *load(checkpoint("llava")), load_data(tmp_path / "rows.jsonl"), max_steps=1)
    (student, its_pictures), (teacher, pictures) = prompts_of(trainer)
    assert (its_pictures, pictures) == (0, 1)
    assert "It is" not in student and "\n\nIt is {number} <video>.<|im_end|>" in teacher


def test_pictures_alone_are_a_hint_and_the_model_may_be_a_name(checkpoint):
    rows = [{**row, "teacher_images": [picture(9)]} for row in image_rows(1, 1, 1, 1)[0]]
    args, adapter = config("distill", max_steps=1), LoraConfig(target_modules=["q_proj"])
    trainer = trl.DistillationTrainer(checkpoint("llava"), args=args, train_dataset=rows, peft_config=adapter)
    assert [pictures for _, pictures in prompts_of(trainer)] == [1, 2] and trainer.state.log_history[0]["loss"] > 0


def test_a_separate_teacher_may_get_a_hint_too(checkpoint):
    rows = answered("hint", image_rows(1, 1, 1, 1)[0])
    trainer = make_trainer("distill", *load(checkpoint("llava")), rows, teacher_hint="See {answer}", max_steps=1)
    assert ["See cat" in text for text, _ in prompts_of(trainer)] == [False, True]
    assert not trainer.fastmm.policy.reference_weights


@pytest.mark.parametrize(
    ("answer", "message"), [(None, "Row 0: .*needs the column `answer`"), ("<|im_end|>", "Row 0: .*control token")]
)
def test_a_row_that_cannot_fill_the_hint_is_a_bad_row(checkpoint, answer, message):
    rows = [{**row, "answer": answer} for row in image_rows(1, 1, 1, 1)[0]]
    with pytest.raises(RowError, match=message):
        make_trainer("hint", *load(checkpoint("llava")), rows).train()


def test_a_missing_teacher_and_a_broken_template_are_named_at_once(checkpoint):
    with pytest.raises(ValueError, match=r"needs a teacher.*teacher_hint"):
        make_trainer("hint", *load(checkpoint("llama")), text_rows(4)[0], teacher_hint=None)
    with pytest.raises(ValueError, match="For a brace, write two"):
        config("hint", teacher_hint='Reply {"total": {answer}}')


def test_no_first_use_check_is_left_for_the_second_step(checkpoint):
    """Of two prompts, the first step takes one from the parity check, and so has nothing to pack."""
    step = second_step("distill", checkpoint("llava"), *image_rows(1, 0), gradient_accumulation_steps=1)
    step.assert_exact_and_read_once()
    assert step.read <= step.least
