"""Sampling a few groups, to see whether a reward function tells their completions apart."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import TrainerState

from fastmm.engine.engine import Engine
from fastmm.engine.generation.sampling_params import end_tokens, sampling_params
from fastmm.health.diagnosis import varies
from fastmm.health.report import Report
from fastmm.health.rewards import RewardError, as_rewards
from fastmm.prompts.prompt import Prompt


@dataclass(frozen=True)
class Example:
    number: int
    row: Mapping[str, Any]  # with its media in its prompt, as the trainer gives it to a reward function
    prompt: Prompt


def try_reward(
    reward: Callable[..., Any], model: Any, processor: Any, examples: Sequence[Example], group: int, report: Report
) -> None:
    name = getattr(reward, "__name__", type(reward).__name__)
    tokenizer, engine = getattr(processor, "tokenizer", processor), Engine(model)
    settings = {"max_new_tokens": report.budget.completion, "pad_token_id": tokenizer.pad_token_id}
    sampling = sampling_params(model, settings, end_tokens(model, tokenizer))
    groups = []
    for example in tqdm(examples, desc="Sampling", unit="group"):
        ids = [completion.tokens for completion in engine.generate([example.prompt] * group, sampling, tokenizer)]
        texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
        try:
            groups.append(as_rewards(name, _call(reward, example.row, ids, texts), group))
        except RewardError as error:
            return report.add_fault(f"Row {example.number}: {error}")

    rewards = torch.tensor(groups)
    sample = f"One completion was {texts[0][:300]!r}."
    if rewards.isnan().all():
        return report.add_fault(f"The reward function '{name}' returned None or NaN for every completion. {sample}")
    varied, known = int(varies(rewards).sum()), rewards[~rewards.isnan()]
    found = f"'{name}' ran from {known.min():g} to {known.max():g}, with a mean of {known.mean():.3g}. {sample}"
    if not varied:
        return report.add_fault(
            f"Rewards vary in none of {len(groups)} groups of {group}, so nothing would be learned. {found}"
        )
    return report.remarks.append(f"Rewards vary in {varied} of {len(groups)} groups of {group}. {found}")


def _call(reward: Callable[..., Any], row: Mapping[str, Any], ids: list[list[int]], texts: list[str]) -> Any:
    """With the arguments that TRL gives."""
    columns = {name: [value] * len(ids) for name, value in row.items() if name not in ("completion", "completion_ids")}
    prompts = columns.pop("prompt")
    completions = texts if isinstance(prompts[0], str) else [[{"role": "assistant", "content": text}] for text in texts]
    logs = dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None)
    result = reward(
        prompts=prompts, completions=completions, completion_ids=ids, trainer_state=TrainerState(), **logs, **columns
    )
    if not inspect.iscoroutine(result):
        return result
    with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already runs an event loop
        return thread.submit(asyncio.run, result).result()
