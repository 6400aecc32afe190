"""Sampling on the plain path: the model's own `generate`, one prompt at a time."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from transformers import GenerationConfig

from fastmm.engine.forward import Runner
from fastmm.engine.sampling import Sampling
from fastmm.prompts.prompt import Prompt, runs
from fastmm.scoped import shadowed


def generate(runner: Runner, prompts: Sequence[Prompt], sampling: Sampling, tokenizer: Any) -> list[list[int]]:
    """One completion for each entry of `prompts`, with its end token."""
    model, base = runner.anatomy.model, runner.anatomy.base
    # Such a model encodes the media once and repeats the result. Any other is given a copy for each row.
    repeats_itself = sampling.do_sample and "num_beams" not in sampling.other and base._supports_mm_encoder_outputs()
    completions = []
    for prompt, rows in runs(prompts):
        inputs = runner.inputs(prompt)
        if not repeats_itself:
            inputs = {name: _repeated(value, rows) for name, value in inputs.items()}
        config = GenerationConfig(
            **{"disable_compile": True, **sampling.for_generate()},
            use_cache=True,
            num_return_sequences=rows if repeats_itself else 1,
        )
        if config.stop_strings:
            inputs["tokenizer"] = tokenizer
        with ExitStack() as stack:
            stack.enter_context(runner.towers.remembering(prompt))
            for owner in {model, base}:  # `generate` fills every unset option from the checkpoint's own config
                stack.enter_context(shadowed(owner, "generation_config", GenerationConfig()))
            output = model.generate(**inputs, generation_config=config)
        sequences = output if isinstance(output, Tensor) else output.sequences
        completions += [_unpadded(row, sampling) for row in sequences[:, len(prompt) :].tolist()]
    return completions


def _repeated(value: Any, rows: int) -> Any:
    """Whole copies, end to end: what a processor makes of a batch of equal prompts, however it packs them."""
    if isinstance(value, Tensor) and value.ndim:
        return value.repeat(rows, *[1] * (value.ndim - 1))
    return value * rows if isinstance(value, list) else value


def _unpadded(tokens: list[int], sampling: Sampling) -> list[int]:
    tokens = sampling.until_stop(tokens)
    if "stop_strings" in sampling.other:  # a row that met one is padded, with no end token
        while len(tokens) > 1 and tokens[-1] == sampling.pad_token_id not in sampling.eos_token_id:
            tokens.pop()
    return tokens
