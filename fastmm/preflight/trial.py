"""Sampling a few groups, to see whether a reward function tells their completions apart."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fastmm.engine.engine import Engine
from fastmm.engine.generation.sampling_params import end_tokens, sampling_params
from fastmm.preflight.findings import Findings
from fastmm.prompts.prompt import Prompt
from fastmm.rewards.calling import RewardError, call_reward, name_of, trl_arguments, varies
from fastmm.rewards.completions import CompletionReader
from fastmm.utils.errors import RowError
from fastmm.utils.hf_compat import Processor, tokenizer_of


@dataclass(frozen=True)
class Example:
    """A row that can be trained on, with its number in the data and its processed prompt."""

    number: int
    row: Mapping[str, Any]  # with its media in its prompt, as the trainer gives it to a reward function
    prompt: Prompt


def try_reward(
    reward: Callable[..., object],
    model: nn.Module,
    processor: Processor,
    examples: Sequence[Example],
    group: int,
    findings: Findings,
) -> None:
    """Sample a group for each example, and add to `findings` whether its rewards vary."""
    name = name_of(reward)
    tokenizer = tokenizer_of(processor)
    engine = Engine(model)
    reader = CompletionReader(engine.runner.structure.base.config, processor)
    settings = {"max_new_tokens": findings.budget.completion, "pad_token_id": tokenizer.pad_token_id}
    sampling = sampling_params(model, settings, end_tokens(model, tokenizer))
    groups = []
    for example in tqdm(examples, desc="Sampling", unit="group"):
        ids = [completion.tokens for completion in engine.generate([example.prompt] * group, sampling, tokenizer)]
        texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
        completions = [reader.from_text(*reply, example.prompt, example.row) for reply in zip(texts, ids, strict=True)]
        try:
            groups.append(call_reward(name, reward, trl_arguments([example.row] * group, completions, ids)).result())
        except (RewardError, RowError) as error:
            findings.add_fault(f"Row {example.number}: {error}")
            return
    _report_rewards(name, torch.tensor(groups), texts[0], findings)


def _report_rewards(name: str, rewards: Tensor, completion: str, findings: Findings) -> None:
    """`rewards` is (groups, rows in a group)."""
    quote = f"One completion was {completion[:300]!r}."
    if rewards.isnan().all():
        findings.add_fault(f"The reward function '{name}' returned None or NaN for every completion. {quote}")
        return
    known = rewards[~rewards.isnan()]
    found = f"'{name}' ran from {known.min():g} to {known.max():g}, with a mean of {known.mean():.3g}. {quote}"
    groups = f"{len(rewards)} groups of {rewards.shape[1]}"
    varied = int(varies(rewards).sum())
    if varied:
        findings.remarks.append(f"Rewards vary in {varied} of {groups}. {found}")
    else:
        findings.add_fault(f"Rewards vary in none of {groups}, so nothing would be learned. {found}")
