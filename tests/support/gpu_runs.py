"""Short whole runs on a GPU or its stand-in, with real autotuning, and rows that end at different times."""

from dataclasses import dataclass, replace
from itertools import product
from unittest.mock import patch

import torch

from fastmm import FastModel
from fastmm.kernels.autotune import KERNELS, references_only
from fastmm.prompts.prompt import Continuation
from support.conversations import calling, zoom
from support.data import image_rows
from support.gpu_mode import scale_gradients
from support.runs import make_trainer, nudge
from support.watching import watching

TUNINGS = {"LoRA": {}, "DoRA": {"use_dora": True}, "a trained head": {"modules_to_save": ["lm_head"]}}
FULL = "full fine-tuning"  # which needs unquantised weights
PROMPTS, GROUP = 2, 2


@dataclass(frozen=True)
class Case:
    tuning: str
    bits: int
    tools: bool

    def __str__(self):
        return f"{self.tuning} in {self.bits} bits{' with tools' if self.tools else ''}"


CASES = [
    Case(tuning, bits, tools)
    for (tuning, bits), tools in product([*product(TUNINGS, (4, 8, 16)), (FULL, 16)], (False, True))
]


def run(folder, case, dtype, steps=2, graphs=True):
    """Train, and assert that the tuned path did it: the kernels, and graphs that the first step captured."""
    for kernel in KERNELS:
        kernel.chosen.clear()
        kernel.problems.clear()
    trainer = _trainer(folder, case, dtype, steps)
    engine, gaps = trainer.fastmm.policy.engine, []
    engine.scheduler.uses_graphs = graphs
    generate = engine.generate

    def compared(prompts, *args, **kwargs):
        if not case.tools:  # with which rows end after different numbers of turns
            limits = [2 + (row + len(gaps)) % len(prompts) for row in range(len(prompts))]
            prompts = [replace(Continuation.of(one), max_new_tokens=n) for one, n in zip(prompts, limits, strict=True)]
        completions = generate(prompts, *args, **kwargs)
        gaps.append(_logprob_gap(engine, prompts, completions, trainer.args.temperature) / engine.runner.tolerance)
        return completions

    with watching() as watch, patch.object(engine, "generate", compared):
        trainer.add_callback(watch)
        trainer.train()

    assert engine.path == "shared" and not watch.slow_notices, watch.notices
    for kernel in KERNELS:
        assert not kernel.problems, (kernel.name, kernel.problems)
    assert max(gaps) < 1, f"sampling is this many tolerances from the model's own log-probs: {gaps}"
    assert watch.with_ended_rows, "no row ended before the others"
    if graphs:
        assert watch.captures[0] and not any(watch.captures[1:]), f"captures in each step: {watch.captures[:-1]}"
        assert all(watch.replays[:-1]) and not watch.eager_steps
    return watch


def _trainer(folder, case, dtype, steps):
    loading = {"load_in_4bit": case.bits == 4, "load_in_8bit": case.bits == 8, "full_finetuning": case.tuning == FULL}
    model, processor = FastModel.from_pretrained(folder, dtype=dtype, **loading)
    if case.tuning != FULL:
        model = FastModel.get_peft_model(model, r=4, finetune_vision_layers=False, **TUNINGS[case.tuning])
        nudge(model, 1)
    settings = {"generation_kwargs": {"min_new_tokens": 5}}
    if case.tools:
        settings = calling(processor, zoom.__name__, PROMPTS * GROUP) | {"extra": {"tools": [zoom]}}
        settings["generation_kwargs"]["max_new_tokens"] = 3
    trainer = make_trainer(
        model,
        processor,
        image_rows(1, 0)[0],
        max_steps=steps,
        num_generations=GROUP,
        gradient_accumulation_steps=PROMPTS * GROUP // 2,
        optim="adamw_torch",
        learning_rate=0.02,  # so large that a graph which read the last step's weights would be found out
        fp16=dtype == torch.float16,
        bf16=dtype == torch.bfloat16,
        use_cpu=not torch.cuda.is_available(),
        **settings,
    )
    if dtype == torch.float16:
        scale_gradients(trainer)
    return trainer


@torch.no_grad()
@references_only()
def _logprob_gap(engine, prompts, completions, temperature):
    """The mean difference between the sampled log-probs and those of the model's own forward on each whole row."""
    gaps = []
    for turn, completion in zip(map(Continuation.of, prompts), completions, strict=True):
        tokens = torch.tensor(completion.tokens)
        logits = engine.runner.structure.model(**engine.runner.row_inputs(turn.whole, tokens)).logits
        logprobs = (logits[0, len(turn) - 1 : -1].float().cpu() / temperature).log_softmax(-1)
        gaps.append(logprobs[range(len(tokens)), tokens] - torch.tensor(completion.logprobs))
    return float(torch.cat(gaps).abs().mean())
