"""Building a trainer that samples: what it needs besides the steps in `trainer/building.py`."""

from typing import Any

from torch import nn
from transformers import Trainer

from fastmm.data.rows import as_dataset
from fastmm.models.adapter.origin import default_processor
from fastmm.models.structure import ModelStructure
from fastmm.patches.grpo import dynamic_sampling
from fastmm.patches.online import distillation, rewards
from fastmm.patches.online.adapter import TrlAdapter
from fastmm.patches.online.callbacks import DiagnosisCallback
from fastmm.patches.online.hints import HintedRowLoader
from fastmm.patches.online.resuming import ResumeCallback
from fastmm.patches.online.rows import RowLoader
from fastmm.patches.online.speech import SpeechRowLoader
from fastmm.patches.online.state import RunState
from fastmm.patches.trainer import building
from fastmm.patches.trainer.sharding import Sharding
from fastmm.utils.logging import warn_once

_REPLACED_FEATURES = {
    "use_liger_kernel": "fastmm's own chunked log-probs run instead",
    "use_liger_loss": "fastmm's own chunked log-probs run instead",
    "use_transformers_paged": "fastmm's own sampling loop runs instead",
    "use_transformers_continuous_batching": "fastmm's own sampling loop runs instead",
}


def adapt_arguments(given: dict[str, Any]) -> None:
    """Change the arguments of `__init__` in place to those that TRL and the engine need."""
    for name in ("train_dataset", "eval_dataset"):
        given[name] = as_dataset(given[name])
    given["processing_class"] = default_processor(given["model"], given["processing_class"])
    building.switch_off(given["args"], _REPLACED_FEATURES)
    if "teacher_model" in given and given["teacher_model"] is None:
        given["teacher_model"] = distillation.default_teacher(given)


def placeholder_tokens(model: nn.Module) -> list[int]:
    return ModelStructure(model).never_sampled


def attach(trainer: Trainer) -> None:
    """Prepare the finished trainer's model for the engine, and put a `RunState` beside it."""
    trl = TrlAdapter(trainer)
    _refuse_unsupported(trl)
    trl.leave_prompts_uncut()
    sharding = Sharding.of(trl)
    policy = building.make_policy(trainer, trl)
    has_dropout = any(isinstance(module, nn.Dropout) and module.p for module in trl.model.modules())
    if has_dropout:
        warn_once(
            "Dropout is on. A prompt that is read once has one dropout mask for its whole group, and sampling "
            "has none, so the update differs from TRL's. Set lora_dropout=0 or disable_dropout=True to match it."
        )
    run = RunState(trl=trl, policy=policy, sharding=sharding, row_loader=_row_loader(trl), has_dropout=has_dropout)
    trainer.add_callback(ResumeCallback(trl))
    building.attach(trainer, run)
    if trl.has_rewards:
        rewards.attach(run)
        trainer.add_callback(DiagnosisCallback(run))
    else:
        distillation.attach(run)


def _row_loader(trl: TrlAdapter) -> RowLoader:
    if ModelStructure(trl.model).frames:
        return SpeechRowLoader(trl)
    is_hinted = trl.teachers and distillation.has_hint(trl.args, trl.train_dataset)
    return HintedRowLoader(trl) if is_hinted else RowLoader(trl)


def _refuse_unsupported(trl: TrlAdapter) -> None:
    has_processor = trl.processor is not trl.tokenizer
    is_multimodal = has_processor or bool(ModelStructure(trl.model).media_modules)
    if trl.tools and is_multimodal and not trl.parses_tool_calls_of_multimodal_models:
        raise NotImplementedError(
            "This release of TRL runs tools only for text models, and would never call them for this one. "
            "To use tools or environments with a multimodal model, pip install --upgrade trl."
        )
    dynamic_sampling.refuse_unsupported(trl)
    if not trl.has_rewards:
        distillation.refuse_unsupported(trl)
