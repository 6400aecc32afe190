"""How well the scheduler fills its slots: 64 rows of very uneven lengths through 16 slots, on the GPU's branches.

    python benchmarks/slots.py

It counts on a CPU that stands in for a GPU, with a tiny model. There are 8 prompts with 8 rows each, and lengths are
log-uniform from 16 to 1,024 tokens. A slot does useful work in a step if its token ends up in a completion.
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

os.environ.update(CUDA_VISIBLE_DEVICES="")
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import numpy as np
import torch
from measure import table
from transformers import LlamaConfig, LlamaForCausalLM

from fastmm.engine.engine import Engine
from fastmm.engine.generation.cuda_graph import CudaGraphs
from fastmm.engine.generation.sampling_params import SamplingParams
from fastmm.engine.generation.sequence import StopChecker
from fastmm.prompts.prompt import Continuation, Prompt
from support.gpu_mode import gpu_mode

PROMPTS, GROUP, SLOTS = 8, 8, 16
SHORTEST, LONGEST = 16, 1024


class StopAtLengths(StopChecker):
    """Gives each row the next of `lengths` when it first appears, and ends it there. The scheduler cannot see them."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self._unused = list(lengths)
        self._by_row: dict[int, int] = {}

    def have_stopped(self, prompts: object, completions: Sequence[Sequence[int]]) -> list[bool]:
        for tokens in completions:
            if id(tokens) not in self._by_row:
                self._by_row[id(tokens)] = self._unused.pop(0)
        return [len(tokens) >= self._by_row[id(tokens)] for tokens in completions]


@torch.no_grad()
def slots_in_each_step(lengths: Sequence[int]) -> list[int]:
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1}
    scheduler = Engine(LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes)).eval()).scheduler
    scheduler.max_slots = SLOTS
    prompts = [Prompt(torch.arange(4) + number) for number in range(PROMPTS)]
    rows = [Continuation(prompt) for prompt in prompts for _ in range(GROUP)]
    with patch.object(CudaGraphs, "run", autospec=True, side_effect=CudaGraphs.run) as run:
        completions = scheduler.generate(rows, SamplingParams(LONGEST, (), 0), StopAtLengths(lengths), {})
    assert [len(completion.tokens) for completion in completions] == list(lengths)
    return [call.args[1] for call in run.call_args_list]


def main() -> None:
    exponents = np.random.default_rng(0).uniform(np.log(SHORTEST), np.log(LONGEST), PROMPTS * GROUP)
    lengths = np.exp(exponents).round().astype(int)
    with gpu_mode(triton=False):
        computed = slots_in_each_step(lengths.tolist())
    decoded = lengths - 1  # a row's first token comes from the prefill
    in_fixed_batches = [SLOTS] * int(decoded.reshape(-1, SLOTS).max(1).sum())
    lines = []
    for name, slots in (("Fixed batches, by arithmetic", in_fixed_batches), ("fastmm", computed)):
        shares = decoded.sum() / sum(slots), decoded.sum() / (SLOTS * len(slots))
        lines.append((name, len(slots), *(f"{share:.0%}" for share in shares)))
    print(table(("Scheduler", "Steps", "Useful, of the slots computed", f"Useful, of all {SLOTS}"), lines))


if __name__ == "__main__":
    main()
