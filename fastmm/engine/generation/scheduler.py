"""The scheduler: it prefills prompts, and decodes as many of their groups together as fit in memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch

from fastmm.engine.attention_backend import AttentionDispatcher
from fastmm.engine.generation.cuda_graph import CudaGraphRunner
from fastmm.engine.generation.decode_loop import DecodeLoop, Group
from fastmm.engine.generation.merged_weights import MergedWeights
from fastmm.engine.generation.sampler import Completion
from fastmm.engine.generation.sampling_params import SamplingParams
from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.phases import PREFILL, PhaseTracker
from fastmm.engine.precision import compute_dtype
from fastmm.engine.prefill import Prefix, prefill
from fastmm.models import memory
from fastmm.prompts.prompt import Prompt, runs

MERGE_FROM = 16  # new tokens: fewer would not repay merging the weights
EAGER_TOKENS = 8  # are decoded before weights are merged or a graph is captured, since short answers are over by then
_BYTES_PER_LOGIT = 32  # the sampler holds a few copies of each row's logits


@dataclass(frozen=True)
class Scheduler:
    """Generation on the shared path."""

    runner: ModelRunner
    dispatcher: AttentionDispatcher
    graphs: CudaGraphRunner
    phases: PhaseTracker
    temperature: float  # the policy's, for its log-probs

    def generate(
        self, prompts: Sequence[Prompt], sampling: SamplingParams, prefilled: Mapping[Prompt, Prefix]
    ) -> list[Completion]:
        """Sample one completion for each entry of `prompts`. Those in `prefilled` are not prefilled again.

        Each row has random numbers of its own, so its completion does not depend on how the rows are batched.
        """
        seed = int(torch.randint(1 << 62, ()))
        rngs = (np.random.default_rng([seed, row]) for row in range(len(prompts)))
        may_be_short = bool(sampling.eos_token_id) and sampling.min_new_tokens < EAGER_TOKENS
        may_be_long = (sampling.max_new_tokens or MERGE_FROM) >= MERGE_FROM
        structure = self.runner.structure
        merged = None
        completions = []
        for groups in self._batches(prompts, sampling, prefilled):
            loop = DecodeLoop(self.runner, groups, sampling, self.temperature, rngs)
            with self.dispatcher.dispatching(loop.cache), loop.keeping_hidden_states():
                if may_be_short:
                    loop.run(CudaGraphRunner(None), until=EAGER_TOKENS)
                if merged is None and may_be_long and not loop.done:
                    merged = MergedWeights(structure, compute_dtype(structure.head.weight))
                with merged.in_use() if merged else nullcontext():
                    loop.run(self.graphs)
            completions += loop.completions()
            del loop  # frees its KV cache before the next batch is prefilled
        return completions

    def _batches(
        self, prompts: Sequence[Prompt], sampling: SamplingParams, prefilled: Mapping[Prompt, Prefix]
    ) -> Iterator[list[Group]]:
        """Prefill and yield as many groups at a time as would fit if every row ran to the limit, and at least one."""
        budget = memory.decode_budget(self.runner.device)
        groups: list[Group] = []
        for prompt, rows in runs(prompts):
            if groups and _bytes_needed(groups, prompt, rows, sampling) > budget:
                yield groups
                groups = []
            groups.append(Group(prompt, self._prefix(prompt, prefilled), rows))
        yield groups

    def _prefix(self, prompt: Prompt, prefilled: Mapping[Prompt, Prefix]) -> Prefix:
        if prompt in prefilled:  # the KV cache empties the prefix that it is given, and scoring still needs this one
            return replace(prefilled[prompt], layers=dict(prefilled[prompt].layers))
        with self.phases.running(PREFILL):
            return prefill(self.runner, self.dispatcher, prompt)


def _bytes_needed(groups: Sequence[Group], prompt: Prompt, rows: int, sampling: SamplingParams) -> float:
    """Estimate the memory for decoding `groups` together with `rows` rows of one more prompt."""
    prefix = groups[-1].prefix
    bytes_per_token = 0.0
    bytes_per_row = _BYTES_PER_LOGIT * prefix.logits.numel()
    for record in prefix.layers.values():
        for name, tensor in record.items():
            if name in ("keys", "values"):
                bytes_per_token += tensor.nbytes / tensor.shape[2]
            else:
                bytes_per_row += tensor.nbytes

    longest_prompt = len(prompt)
    for group in groups:
        longest_prompt = max(longest_prompt, len(group.prompt))
        rows += group.rows
    prompt_tokens = (len(groups) + 1) * longest_prompt
    completion_tokens = rows * (sampling.max_new_tokens or longest_prompt)
    return (prompt_tokens + completion_tokens) * bytes_per_token + rows * bytes_per_row
