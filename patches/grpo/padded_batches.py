"""What the edited trainer calls on TRL 0.20 to 0.24: the usual seams, in the shapes that those versions use."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastmm.errors import RowError
from fastmm.models.lora import changes_nothing
from fastmm.notices import warn_once
from fastmm.patches.grpo import hooks
from fastmm.patches.grpo.microbatches import PROMPTS
from fastmm.prompts import messages

# What later versions added, at the values that leave each feature off.
_ADDED_LATER: dict[str, Any] = {
    "tools": None,
    "rollout_func": None,
    "environment_factories": None,
    "chat_template": None,
    "chat_template_kwargs": {},
    "entropy_coef": 0.0,
    "use_adaptive_entropy": False,
    "aux_loss_enabled": False,
}


def __getattr__(name: str) -> Any:
    return getattr(hooks, name)


def attach(trainer: Any) -> None:
    for name, value in _ADDED_LATER.items():
        vars(trainer).setdefault(name, value)
    trainer._tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    ends = trainer.model.generation_config.eos_token_id or []
    trainer.eos_token_ids = list(dict.fromkeys([trainer.eos_token_id, *([ends] if isinstance(ends, int) else ends)]))
    trainer.max_prompt_length = None  # TRL would cut through media. The intake keeps to the budget instead.
    for name, instead in (("use_liger_loss", "chunked log-probs"), ("use_transformers_paged", "sampling loop")):
        if getattr(trainer, name):
            warn_once(f"{name}=True is not needed: fastmm's own {instead} run instead.")
            setattr(trainer, name, False)
    hooks.attach(trainer)
    trainer.fastmm.before_trl_1 = True
    if isinstance(trainer.model, PeftModel) and trainer.beta and not changes_nothing(trainer.model):
        trained = (weight for weight in trainer.model.parameters() if weight.requires_grad)
        trainer.fastmm.starting_point = {weight: weight.detach().clone() for weight in trained}


def reference(trainer: Any, disable_adapter: Callable[[], Any]) -> AbstractContextManager[None]:
    """These versions measure KL from the bare base, even when training starts from a warmed-up adapter."""
    return _holding(trainer.fastmm.starting_point) if trainer.fastmm.starting_point else disable_adapter()


@contextmanager
def _holding(values: Mapping[Tensor, Tensor]) -> Iterator[None]:
    own = {weight: weight.data for weight in values}
    try:
        for weight, value in values.items():
            weight.data = value.to(weight)
        yield
    finally:
        for weight, value in own.items():
            weight.data = value


def take(trainer: Any, rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    rows = hooks.take(trainer, rows)
    for row in rows:
        if trainer.use_vllm and messages.media_parts(row["prompt"]):
            raise RowError("Before TRL 1.20, fastmm sends only text through vLLM. Set use_vllm=False.")
        if messages.ends_in_answer(row["prompt"]):  # TRL joins this turn to the completion, as a string
            row["prompt"][-1:] = messages.text_only(row["prompt"][-1:])
    return rows


def train_loader(trainer: Any) -> Any:
    if trainer.train_dataset is None:
        raise ValueError("Training needs a train_dataset.")
    return trainer._get_dataloader(
        dataset=trainer.train_dataset,
        description="Training",
        batch_size=trainer._train_batch_size * trainer.args.steps_per_generation,
        sampler_fn=trainer._get_train_sampler,
        is_training=True,
    )


def score(*args: Any) -> tuple[Tensor, Tensor | None]:
    return hooks.score(*args)[:2]


def sample_lists(trainer: Any, prompts: Sequence[Any]) -> tuple[Any, ...]:
    """TRL 0.24 processes and samples in one method."""
    ids, images, _ = hooks.tokenize(trainer, prompts)
    return ids, hooks.sample(trainer, ids, images), None, {}


def padded_prompts(trainer: Any, prompts: Sequence[Any]) -> dict[str, Any]:
    """Until 0.23, TRL works on the processor's padded batch."""
    ids, _, _ = hooks.tokenize(trainer, prompts)
    trainer.fastmm.watch.prompts = [row.prompt for row in ids]
    return {
        "input_ids": _padded(ids, trainer.pad_token_id, "left"),
        "attention_mask": _padded([[1] * len(row) for row in ids], 0, "left"),
        PROMPTS: trainer.fastmm.watch.prompts,
    }


def prompt_texts(trainer: Any) -> list[str]:
    """For TRL's logs, or in full for vLLM."""
    ids = [taken.prompt.ids for taken in trainer.fastmm.intake.taken]
    return trainer._tokenizer.batch_decode(ids, skip_special_tokens=not trainer.use_vllm)


def sample_padded(trainer: Any, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """The completions, and the whole rows."""
    completions = _padded(hooks.sample_from(trainer, batch[PROMPTS]), trainer.pad_token_id, "right").to(
        batch["input_ids"].device
    )
    return completions, torch.cat([batch["input_ids"], completions], 1)


def ends(trainer: Any, completions: Tensor) -> Tensor:
    """Where each row stopped. TRL knows one end token, and would train on the padding after any other."""
    found = torch.isin(completions, completions.new_tensor(trainer.eos_token_ids))
    for row, done in enumerate(() if trainer.use_vllm else trainer.fastmm.completions):
        found[row, len(done.tokens) - 1] |= len(done.tokens) < trainer.max_completion_length
    return found


def _padded(rows: Sequence[Sequence[int]], value: int, side: str) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], True, value, side)
