"""Sampling on the shared path: prompts are read, and then decode together in waves that fit in memory."""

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
from fastmm.engine.prefill import Prefix, prefill
from fastmm.engine.scoring.lm_head import compute_dtype
from fastmm.models import memory
from fastmm.prompts.prompt import Prompt, runs

MERGE_FROM = 16  # new tokens: fewer would not repay the copy
TRIAL = 8  # tokens drawn before anything is folded or recorded, since short answers are over by then


@dataclass(frozen=True)
class Scheduler:
    runner: ModelRunner
    dispatcher: AttentionDispatcher
    graphs: CudaGraphRunner
    phases: PhaseTracker
    temperature: float  # the policy's, for its log-probs

    def sample(
        self, prompts: Sequence[Prompt], sampling: SamplingParams, already_read: Mapping[Prompt, Prefix]
    ) -> list[Completion]:
        """One completion for each entry of `prompts`. Each row has random numbers of its own, whatever its wave."""
        seed = int(torch.randint(1 << 62, ()))
        chances = (np.random.default_rng([seed, row]) for row in range(len(prompts)))
        worth_folding = (sampling.max_new_tokens or MERGE_FROM) >= MERGE_FROM
        may_be_short = bool(sampling.eos_token_id) and sampling.min_new_tokens < TRIAL
        folded, completions = None, []
        for groups in self._waves(prompts, sampling, already_read):
            wave = DecodeLoop(self.runner, groups, sampling, self.temperature, chances)
            with self.dispatcher.dispatching(wave.decoding), wave.watching():
                if may_be_short:
                    wave.run(CudaGraphRunner(None), until=TRIAL)
                if folded is None and worth_folding and not wave.done:
                    folded = MergedWeights(self.runner.structure, compute_dtype(self.runner.structure.head.weight))
                with folded.in_use() if folded else nullcontext():
                    wave.run(self.graphs)
            completions += wave.completions()
            del wave  # before the next one's prompts are read
        return completions

    def _waves(
        self, prompts: Sequence[Prompt], sampling: SamplingParams, already_read: Mapping[Prompt, Prefix]
    ) -> Iterator[list[Group]]:
        """As many groups as would fit if every row ran to the limit, and at least one."""
        budget, per_token, per_row = memory.free(self.runner.device), 0.0, 0.0
        groups: list[Group] = []
        for prompt, rows in runs(prompts):
            longest = max(len(member) for member in (prompt, *(group.prompt for group in groups)))
            total = rows + sum(group.rows for group in groups)
            tokens = (1 + len(groups)) * longest + total * (sampling.max_new_tokens or longest)
            if groups and tokens * per_token + total * per_row > budget:
                yield groups
                groups = []
            with self.phases.running(PREFILL):
                prefix = already_read.get(prompt) or prefill(self.runner, self.dispatcher, prompt)
            per_token, per_row = _costs(prefix)
            groups.append(Group(prompt, replace(prefix, layers=dict(prefix.layers)), rows))  # the copy gets emptied
            del prefix
        yield groups


def _costs(prefix: Prefix) -> tuple[float, float]:
    """Bytes for each cached token, and for each row: its recurrent states, and a few copies of its logits."""
    recorded = [(name, tensor) for record in prefix.layers.values() for name, tensor in record.items()]
    per_token = sum(tensor.nbytes / tensor.shape[2] for name, tensor in recorded if name in ("keys", "values"))
    states = sum(tensor.nbytes for name, tensor in recorded if name not in ("keys", "values"))
    return per_token, states + 32 * prefix.logits.numel()
