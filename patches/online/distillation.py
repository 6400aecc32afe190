"""The parts of a step that differ in distillation: the teacher, and hidden states in place of log-probs.

TRL computes the divergence from both models' hidden states, a tile of logits at a time.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig

from fastmm.data.columns import TEACHER_IMAGES
from fastmm.data.survey import undecoded_rows
from fastmm.kernels.logprobs import tile_shape
from fastmm.models.layers.float16 import prevent_overflow
from fastmm.models.structure import ModelStructure
from fastmm.patches.online.adapter import SAMPLES, TrlAdapter
from fastmm.patches.online.state import HINTED, RunState
from fastmm.patches.online.teacher import StartingWeights
from fastmm.patches.trainer.building import prepare_for_the_engine
from fastmm.training.scoring import batch_of_samples
from fastmm.utils import phases
from fastmm.utils.scoped import override_attr, override_attrs


def has_hint(args: object, rows: object) -> bool:
    """Whether the teacher is shown more than the student."""
    return getattr(args, "teacher_hint", None) is not None or TEACHER_IMAGES in next(undecoded_rows(rows), ())


def default_teacher(given: dict[str, Any]) -> StartingWeights | None:
    """Return the teacher of a trainer that is given none: with a hint, the model itself."""
    model, args = given["model"], given["args"]
    if not has_hint(args, given["train_dataset"]):
        return None
    if not isinstance(model, str):
        return StartingWeights(model.config)
    options = {"trust_remote_code": getattr(args, "trust_remote_code", False)}
    options |= {name: value for name, value in (args.model_init_kwargs or {}).items() if name in ("revision", "token")}
    config = AutoConfig.from_pretrained(model, **options)
    config = getattr(config, "thinker_config", config)
    config._attn_implementation = "sdpa"  # which only a loaded model has, and which TRL reads of every teacher
    return StartingWeights(config)


def shard_teacher(shard: Callable[..., nn.Module], teacher: nn.Module, *args: object, **kwargs: object) -> nn.Module:
    return teacher if isinstance(teacher, StartingWeights) else shard(teacher, *args, **kwargs)


def refuse_unsupported(trl: TrlAdapter) -> None:
    if ModelStructure(trl.model).frames:
        raise NotImplementedError("A speech model cannot be distilled. Train it with GRPOTrainer or RLOOTrainer.")
    if not trl.teachers and not trl.has_own_loss:
        raise ValueError(
            "Distillation needs a teacher. Pass teacher_model, or let the model teach itself with a hint, as in "
            "DistillationConfig(teacher_hint='The answer is {answer}.')."
        )


def attach(run: RunState) -> None:
    """Give each teacher its engine."""
    for teacher in run.trl.teachers:
        if isinstance(teacher, StartingWeights):
            teacher.policy = run.policy
        else:
            prevent_overflow(teacher, run.trl.args.fp16)
            prepare_for_the_engine(teacher)
            run.policy_of(teacher, "teacher")


def in_small_tiles(run: RunState) -> AbstractContextManager[None]:
    """Give TRL's divergence the tiles of fastmm's log-probs. Its own take up to 512 MB each, and it holds several."""
    divergence = sys.modules.get("trl.kernels.chunked_divergence")  # earlier releases take 256 tokens at a time
    if run.trl.has_rewards or divergence is None:
        return nullcontext()
    rows, columns = tile_shape(run.trl.accelerator.device)
    return override_attrs([(divergence, "TOKEN_CHUNK_SIZE", rows), (divergence, "VOCAB_CHUNK_SIZE", columns)])


def for_rows(
    run: RunState, rows: Sequence[int], call_teacher: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    """Call one of several teachers, on these rows of the batch."""
    with override_attr(run, "teacher_rows", rows):
        return call_teacher(*args, **kwargs)


def hidden_states(run: RunState, model: nn.Module, input_ids: Tensor, attention_mask: Tensor, count: int) -> Tensor:
    """Return the `(rows, count, width)` states with which the student or a teacher predicts each row's last tokens."""
    is_self_taught = isinstance(model, StartingWeights)
    policy = run.policy if is_self_taught else run.policy_of(model, "teacher")
    is_teacher = is_self_taught or policy is not run.policy
    samples = run.batch[HINTED if is_teacher and HINTED in run.batch else SAMPLES]
    if run.teacher_rows is not None:
        samples = [samples[row] for row in run.teacher_rows]
    lengths = attention_mask[:, -count:].sum(1).tolist()
    batch = batch_of_samples(policy.structure, samples, input_ids[:, -count:], lengths)

    upcoming = run.microbatch.upcoming_prompts if run.microbatch and not run.trl.has_own_loss else ()
    weights = run.policy.reference() if is_self_taught else nullcontext()
    phase = phases.TEACHER if is_teacher else phases.POLICY
    with run.policy.phases.running(phase), run.trl.accelerator.autocast(), weights, run.sharding.passes(policy):
        states = policy.states(batch, upcoming)
    if torch.is_grad_enabled() and not states.requires_grad:  # only the encoder trains, and these rows are text
        states.requires_grad_()
    return states
