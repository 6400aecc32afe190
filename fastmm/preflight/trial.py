"""Sampling a few groups, to see whether a reward function tells their completions apart."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fastmm.preflight.findings import Findings
from fastmm.rewards.calling import RewardError, call_reward, name_of, trl_arguments, varies
from fastmm.rewards.completions import CompletionReader
from fastmm.training.policy import Policy
from fastmm.training.types import EncodedRow
from fastmm.utils.errors import RowError
from fastmm.utils.hf_compat import Processor


def try_reward(
    reward: Callable[..., object],
    model: nn.Module,
    processor: Processor,
    examples: Sequence[EncodedRow],
    group: int,
    findings: Findings,
) -> None:
    """Sample a group for each example, and add to `findings` whether its rewards vary."""
    name = name_of(reward)
    policy = Policy(model, processor, keep_reference=False)
    policy.announce("policy")
    reader = CompletionReader(policy.structure.base.config, processor)
    groups = []
    for example in tqdm(examples, desc="Sampling", unit="group"):
        (replies,) = policy.generate([example.prompt], group, findings.budget.completion, temperature=1.0)
        ids = [reply.token_ids for reply in replies]
        completions = [reader.from_text(reply.text, reply.token_ids, example.prompt, example.row) for reply in replies]
        try:
            groups.append(call_reward(name, reward, trl_arguments([example.row] * group, completions, ids)).result())
        except (RewardError, RowError) as error:
            findings.add_fault(f"Row {example.number}: {error}")
            return
    _add_verdict(name, torch.tensor(groups), replies[0].text, findings)


def _add_verdict(name: str, rewards: Tensor, completion: str, findings: Findings) -> None:
    """Add a remark if the `(groups, group size)` rewards vary within some group, and otherwise a fault."""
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
