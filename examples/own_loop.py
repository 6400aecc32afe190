"""GRPO in a loop of your own, on `fastmm.Policy`. Its update is that of TRL's trainer with the DAPO loss."""

from collections.abc import Callable
from typing import Any

import torch

import fastmm

GROUP, MAX_NEW_TOKENS, TEMPERATURE, BETA = 16, 2, 1.5, 0.01


def backward(policy: fastmm.Policy, rows: list[dict[str, Any]], reward: Callable[..., list[Any]]) -> float:
    """Sample a group for each row, add the gradient of their loss to the weights, and return the mean reward."""
    prompts = policy.encode(rows)
    groups = policy.generate(prompts, n=GROUP, max_new_tokens=MAX_NEW_TOKENS, temperature=TEMPERATURE)
    answers = [row["answer"] for row in rows for _ in range(GROUP)]
    texts = [reply.text for group in groups for reply in group]
    rewards = torch.tensor(reward(completions=texts, answer=answers)).view(len(rows), GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)

    with policy.reference():
        reference = policy.logprobs(prompts, groups, TEMPERATURE)
    current = policy.logprobs(prompts, groups, TEMPERATURE)
    losses = []
    for row, group in enumerate(current):
        for logprobs, before, advantage in zip(group, reference[row], advantages[row], strict=True):
            ratio = (logprobs - logprobs.detach()).exp()  # 1, with the gradient of the policy's probability
            kl = (before - logprobs).exp() - (before - logprobs) - 1
            losses.append(ratio * (BETA * kl - advantage))
    torch.cat(losses).mean().backward()  # through each prompt once
    return rewards.mean().item()


if __name__ == "__main__":
    from digits import MODEL, make_rows, use_small_tiles

    model, processor = fastmm.FastVisionModel.from_pretrained(MODEL, load_in_4bit=False)
    use_small_tiles(processor)
    model = fastmm.FastVisionModel.get_peft_model(model, r=16, finetune_vision_layers=False).train()
    policy, (rows, _) = fastmm.Policy(model, processor), make_rows()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=3e-4)
    for start in range(0, len(rows), 4):
        print(f"reward {backward(policy, rows[start : start + 4], fastmm.rewards.number()):.2f}")
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained("outputs/own_loop")
