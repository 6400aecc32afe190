"""Sampling on the shared path."""

from collections.abc import Sequence
from itertools import count

import torch

from fastmm.engine.decoding import Decoding
from fastmm.engine.forward import Runner
from fastmm.engine.prefix import read_prefix
from fastmm.engine.routing import Router
from fastmm.engine.sampling import Sampler, Sampling
from fastmm.prompts.prompt import Prompt, runs


def roll_out(runner: Runner, router: Router, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[int]]:
    """One completion for each entry of `prompts`, with its end token. A finished row leaves the batch."""
    groups = [(read_prefix(runner, router, prompt), rows) for prompt, rows in runs(prompts)]
    logits = torch.cat([prefix.logits.expand(rows, -1) for prefix, rows in groups])
    decoding, sampler = Decoding(runner, router, groups), Sampler(sampling, prompts, logits)

    completions: list[list[int]] = [[] for _ in prompts]
    unfinished = completions
    for step in count():
        tokens = sampler.draw(logits, step)
        for completion, token in zip(unfinished, tokens.tolist(), strict=True):
            completion.append(token)
        going = [row for row, completion in enumerate(unfinished) if completion[-1] not in sampling.eos_token_id]
        if not going or step + 1 == sampling.max_new_tokens:
            break
        if len(going) < len(unfinished):
            rows = tokens.new_tensor(going)
            decoding.keep(rows)
            sampler.keep(rows)
            tokens, unfinished = tokens[rows], [unfinished[row] for row in going]
        logits = decoding.step(tokens).logits[:, -1]
    return completions
