"""Sampling on the plain path: the model's own `generate`, one prompt at a time."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, StoppingCriteria

from fastmm.engine.finite import bad_logits_error
from fastmm.engine.generation.sampler import Completion, policy_scores
from fastmm.engine.generation.sampling_params import SamplingParams
from fastmm.engine.model_runner import ModelRunner
from fastmm.prompts.prompt import Prompt, runs
from fastmm.scoped import override_attr
from fastmm.stack import encodes_media_once


def generate_with_transformers(
    runner: ModelRunner, prompts: Sequence[Prompt], sampling: SamplingParams, temperature: float, tokenizer: Any
) -> list[Completion]:
    """One completion for each entry of `prompts`."""
    model, base = runner.structure.model, runner.structure.base
    # Such a model encodes the media once and repeats the result. Any other is given a copy for each row.
    repeats_itself = sampling.do_sample and "num_beams" not in sampling.other and encodes_media_once(base)
    completions = []
    for prompt, rows in runs(prompts):
        inputs = runner.inputs(prompt)
        if not repeats_itself:
            inputs = {name: _repeated(value, rows) for name, value in inputs.items()}
        config = GenerationConfig(
            **{"disable_compile": True, "remove_invalid_values": True, **sampling.for_generate()},
            use_cache=True,
            num_return_sequences=rows if repeats_itself else 1,
        )
        if config.stop_strings:
            inputs["tokenizer"] = tokenizer
        recorder = _Recorder(runner, prompt, temperature)
        with ExitStack() as stack:
            stack.enter_context(base.register_forward_hook(recorder.see_logits))
            stack.enter_context(runner.encoder_cache.remembering(prompt))
            for owner in {model, base}:  # `generate` fills every unset option from the checkpoint's own config
                stack.enter_context(override_attr(owner, "generation_config", GenerationConfig()))
            output = model.generate(**inputs, generation_config=config, stopping_criteria=[recorder])
        sequences = output if isinstance(output, Tensor) else output.sequences
        in_step = "num_beams" not in sampling.other and len(recorder.logprobs) == sequences.shape[1] - len(prompt)
        logprobs = torch.stack(recorder.logprobs, 1).tolist() if in_step else None
        for row, padded in enumerate(sequences[:, len(prompt) :].tolist()):
            tokens = _unpadded(padded, sampling)
            completions.append(Completion(tokens, logprobs and logprobs[row][: len(tokens)]))
    return completions


class _Recorder(StoppingCriteria):
    """Stops nothing. It is the one place where `generate` shows each token as it is drawn."""

    def __init__(self, runner: ModelRunner, prompt: Prompt, temperature: float) -> None:
        self._runner, self._prompt, self._temperature = runner, prompt, temperature
        self._logits = torch.empty(0)
        self.logprobs: list[Tensor] = []

    def see_logits(self, module: Any, args: Any, output: Any) -> None:
        self._logits = output.logits[:, -1]

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        if len(self._logits) == len(input_ids):
            tokens = input_ids[:, -1].to(self._logits.device)
            self.logprobs.append(policy_scores(self._logits, tokens, self._temperature)[:, 0])
            if self.logprobs[-1].isnan().any():
                row = int(self.logprobs[-1].isnan().int().argmax())
                raise bad_logits_error(self._runner, self._prompt, input_ids[row, len(self._prompt) : -1])
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


def _repeated(value: Any, rows: int) -> Any:
    """Whole copies, end to end: what a processor makes of a batch of equal prompts, however it packs them."""
    if isinstance(value, Tensor) and value.ndim:
        return value.repeat(rows, *[1] * (value.ndim - 1))
    return value * rows if isinstance(value, list) else value


def _unpadded(tokens: list[int], sampling: SamplingParams) -> list[int]:
    tokens = sampling.until_stop(tokens)
    if "stop_strings" in sampling.other:  # a row that met one is padded, with no end token
        while len(tokens) > 1 and tokens[-1] == sampling.pad_token_id not in sampling.eos_token_id:
            tokens.pop()
    return tokens
