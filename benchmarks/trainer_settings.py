"""The settings and arguments with which each of TRL's trainers runs a workload, on every side."""

from typing import Any

import transformers
from measure import DEVICE
from workloads import Processor, Workload
from zoom_tool import Zoom, force_calls, let_stock_run

Keywords = dict[str, Any]


def of(side: str, workload: Workload, model: Any, processor: Processor) -> tuple[Keywords, Keywords]:
    """Return the settings of the config, and the trainer's further arguments. Rows keep their order."""
    rows = workload.rows * workload.questions * (workload.group if has_rewards(workload) else 1)
    sizes = {"per_device_train_batch_size": workload.batch, "gradient_accumulation_steps": rows // workload.batch}
    build = _for_sampling if samples(workload) else _for_given_completions
    settings, arguments = build(side, workload, model, processor)
    return {**sizes, **settings, **workload.settings}, arguments


def has_rewards(workload: Workload) -> bool:
    return workload.method in ("GRPO", "RLOO")


def samples(workload: Workload) -> bool:
    return has_rewards(workload) or workload.method == "Distillation"


def _for_sampling(side: str, workload: Workload, model: Any, processor: Processor) -> tuple[Keywords, Keywords]:
    generation: Keywords = {} if workload.natural else {"min_new_tokens": workload.new_tokens}
    if side == "unsloth":  # its TRL lets random weights sample these, which scoring would then take for an image
        generation["suppress_tokens"] = [processor.image_token_id, processor.video_token_id]
    settings = {"max_completion_length": workload.new_tokens, "shuffle_dataset": workload.questions == 1}
    arguments: Keywords = {}
    if workload.calls:
        force_calls(processor, workload.images)
        if side == "stock":
            let_stock_run(model, processor, workload.group)
        arguments["environment_factory"] = Zoom
        generation["max_new_tokens"] = workload.new_tokens
        settings.update(max_completion_length=512, max_tool_calling_iterations=workload.calls)
    if workload.teacher is None:
        return {
            **settings,
            "generation_kwargs": generation,
            "num_generations": workload.group,
            "beta": workload.beta,
        }, arguments
    auto_class = transformers.AutoModelForImageTextToText if workload.images else transformers.AutoModelForCausalLM
    teacher = auto_class.from_pretrained(workload.teacher, dtype=workload.dtype, device_map=DEVICE)
    if workload.teacher == workload.model:  # as after a fine-tune. The student's own weights would teach it nothing
        teacher.get_decoder().norm.weight.data *= 1.1
    return {**settings, "generation_kwargs": generation}, {**arguments, "teacher_model": teacher}


def _for_given_completions(
    side: str, workload: Workload, model: Any, processor: Processor
) -> tuple[Keywords, Keywords]:
    settings: Keywords = {"max_length": None, "train_sampling_strategy": "sequential"}
    if (side, workload.method) != ("unsloth", "SFT"):
        return settings, {}
    from unsloth.trainer import UnslothVisionDataCollator  # as in its notebooks

    settings.update(remove_unused_columns=False, dataset_kwargs={"skip_prepare_dataset": True})
    return settings, {"data_collator": UnslothVisionDataCollator(model, processor, resize="max")}
