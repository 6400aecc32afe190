"""Sampling on the shared path."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count

import torch

from fastmm.engine.decoding import Decoding
from fastmm.engine.finite import bad_logits_error
from fastmm.engine.forward import Runner
from fastmm.engine.prefix import Prefix, read_prefix
from fastmm.engine.routing import Router
from fastmm.engine.sampling import Completion, Sampler, Sampling, policy_logprobs
from fastmm.prompts.prompt import Prompt, runs


def roll_out(
    runner: Runner,
    router: Router,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    temperature: float,
    already_read: Mapping[Prompt, Prefix],
) -> list[Completion]:
    """One completion for each entry of `prompts`. A finished row leaves the batch."""
    groups = []
    for prompt, rows in runs(prompts):
        prefix = already_read.get(prompt) or read_prefix(runner, router, prompt)
        groups.append((replace(prefix, layers=dict(prefix.layers)), rows))  # `Decoding` empties the copy
    logits = torch.cat([prefix.logits.expand(rows, -1) for prefix, rows in groups])
    decoding, sampler = Decoding(runner, router, groups), Sampler(sampling, prompts, logits)

    tokens_of: list[list[int]] = [[] for _ in prompts]
    logprobs_of: list[list[float]] = [[] for _ in prompts]
    unfinished = list(range(len(prompts)))
    for step in count():
        tokens = sampler.draw(logits, step)
        logprobs = policy_logprobs(logits, tokens, temperature)
        for row, token, logprob in zip(unfinished, tokens.tolist(), logprobs.tolist(), strict=True):
            if not math.isfinite(logprob):
                raise bad_logits_error(runner, prompts[row], tokens.new_tensor(tokens_of[row]))
            tokens_of[row].append(token)
            logprobs_of[row].append(logprob)
        going = [at for at, row in enumerate(unfinished) if tokens_of[row][-1] not in sampling.eos_token_id]
        if not going or step + 1 == sampling.max_new_tokens:
            break
        if len(going) < len(unfinished):
            kept = tokens.new_tensor(going)
            decoding.keep(kept)
            sampler.keep(kept)
            tokens, unfinished = tokens[kept], [unfinished[at] for at in going]
        logits = decoding.step(tokens).logits[:, -1]
    return list(map(Completion, tokens_of, logprobs_of))
