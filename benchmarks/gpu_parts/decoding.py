"""Decoding: CUDA graph replay against the eager loop, and a token's time against the card's memory bandwidth."""

from contextlib import nullcontext
from itertools import product
from pathlib import Path

import torch
import turns
from measure import DEVICE, median_seconds, peak_bytes, release_memory, reset_peak, time_once
from peft import PeftModel

from fastmm.engine.engine import Engine
from fastmm.engine.generation.sampling_params import sampling_params
from fastmm.engine.types import Completion
from fastmm.prompts.builder import PromptBuilder
from fastmm.prompts.prompt import Prompt
from gpu_parts.checkpoints import (
    load_with_lora,
    model_name,
    random_checkpoint,
    randomize_adapter,
    tiny_checkpoint,
)
from gpu_parts.context import Context, format_precision, format_seconds, gpu_is_smaller_than, half_dtypes
from gpu_parts.layers import require_sound_kernels
from gpu_parts.steps import T4_NOTEBOOK
from support.data import picture, user
from support.gpu_mode import gpu_mode
from support.shapes import QWEN3_VL_8B
from support.watching import watching

LOGPROB_BOUND = 1e-3  # nats. A replay launches the same kernels as the eager step.
EAGER_TOKENS = 24
PROFILED_TOKENS = 100
GRAPH = "CUDA graph" if DEVICE == "cuda" else "stand-in for a CUDA graph"


class Rollout:
    """Samples one group for a prompt with an image, with CUDA graphs or without. A CPU takes the GPU's branches."""

    def __init__(self, model: PeftModel, prompt: Prompt, rows: int, graphs: bool) -> None:
        self.replays = 0
        self._model = model.eval()
        self._prompts = [prompt] * rows
        self._engine = Engine(model)
        self._engine.scheduler.uses_graphs = graphs

    def sample(self, tokens: int) -> list[Completion]:
        torch.manual_seed(0)
        params = sampling_params(self._model, {"max_new_tokens": tokens, "pad_token_id": 0})
        dtype = self._model.get_input_embeddings().weight.dtype
        with (
            nullcontext() if DEVICE == "cuda" else gpu_mode(triton=False),
            watching() as watch,
            torch.autocast(DEVICE, dtype),  # as the trainer samples
        ):
            completions = self._engine.generate(self._prompts, params)
        self.replays += sum(watch.replays)
        if self._engine.path != "shared":
            raise RuntimeError("Sampling ran on the transformers fallback.")
        require_sound_kernels()
        return completions

    def seconds_per_token(self, tokens: int) -> float:
        """Without the prefill and the first step's one-off work, but with each rollout's check of its graphs."""
        self.sample(tokens)
        with turns.alone():
            prefill = median_seconds(lambda: self.sample(1), repeats=1)
            return (time_once(lambda: self.sample(tokens)) - prefill) / (tokens - 1)

    def require_replays(self) -> None:
        if not self.replays:
            raise RuntimeError("Decoding ran without CUDA graphs. fastmm's notice on standard error says why.")


def compare_graphs(context: Context) -> None:
    """With the same random numbers, replay must sample the eager loop's tokens, with its log-probs."""
    cases = list(product(("qwen3_vl", "qwen3_5"), half_dtypes(), (None, 4, 8)))
    if context.small:
        cases = cases[::5]  # which still has each family, quantisation and dtype
    for family, dtype, bits in cases:
        what = f"{GRAPH} on tiny {family}, {format_precision(bits, dtype)}"
        with context.attempt(what):
            _compare_graphs(context, what, tiny_checkpoint(context, family), bits, dtype)


def _compare_graphs(context: Context, what: str, folder: Path, bits: int | None, dtype: torch.dtype) -> None:
    tokens = 20 if context.small else 600  # enough for the KV cache to grow, which captures again
    model, prompt = _load(folder, bits, dtype, image_side=64)
    randomize_adapter(model)
    expected = Rollout(model, prompt, rows=4, graphs=False).sample(tokens)
    rollout = Rollout(model, prompt, rows=4, graphs=True)
    found = rollout.sample(tokens)
    rollout.require_replays()

    same_rows, gap = 0, 0.0
    for eager, replayed in zip(expected, found, strict=True):
        same_rows += eager.tokens == replayed.tokens
        difference = torch.tensor(eager.logprobs) - torch.tensor(replayed.logprobs)
        gap = max(gap, float(difference.abs().max()))
    figure = f"{rollout.replays} replays, {same_rows} of {len(found)} rows equal, log-probs within {gap:.1e}"
    passed = same_rows == len(found) and gap <= LOGPROB_BOUND
    context.add_verdict(what, "the eager loop", f"bound {LOGPROB_BOUND:g}", figure, passed)


def time_tokens(context: Context) -> None:
    """A token cannot be faster than one read of the weights. This measures how far from that limit it is."""
    bandwidth = _memory_bandwidth(1 << 24 if context.small else 1 << 30)
    context.add_row("memory bandwidth", "a copy, read and written", f"{bandwidth / 1e9:.0f} GB/s")
    folder = random_checkpoint(context, QWEN3_VL_8B)
    dtypes = half_dtypes()
    for bits, dtype in (*product([4], dtypes), (8, dtypes[-1]), (None, dtypes[-1])):
        what = f"a token of {model_name(context, QWEN3_VL_8B)}, {format_precision(bits, dtype)}"
        if context.step_options.dtype not in (None, dtype):
            continue
        if bits is None and not context.small and gpu_is_smaller_than(20e9):
            context.add_row(what, outcome="skipped: the weights do not fit this GPU")
            continue
        with context.attempt(what):
            _time_token(context, what, folder, bits, dtype, bandwidth)
        release_memory()


def _time_token(
    context: Context, what: str, folder: Path, bits: int | None, dtype: torch.dtype, bandwidth: float
) -> None:
    tokens = 20 if context.small else T4_NOTEBOOK.new_tokens
    model, prompt = _load(folder, bits, dtype, T4_NOTEBOOK.image_side)
    reset_peak()
    rollout = Rollout(model, prompt, T4_NOTEBOOK.group, graphs=True)
    ours = rollout.seconds_per_token(tokens)
    size = _bytes_read_per_token(model)
    limit = size / bandwidth
    against = f"reading {size / 1e9:.2f} GB of weights"
    context.add_row(what, against, format_seconds(limit), format_seconds(ours), f"{ours / limit:.1f}x the limit")
    context.add_row(f"{what}, peak memory", ours=f"{peak_bytes() / 1e9:.2f} GB")
    rollout.require_replays()
    if context.step_options.profiles:
        _profile(rollout, context.step_options.profiles / f"decode-{bits or 16}-{dtype}.txt")
    eager = Rollout(model, prompt, T4_NOTEBOOK.group, graphs=False).seconds_per_token(min(tokens, EAGER_TOKENS))
    context.add_timing(f"{what}, by {GRAPH}", "the eager loop", eager, ours)


def _profile(rollout: Rollout, path: Path) -> None:
    with turns.alone(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        rollout.sample(PROFILED_TOKENS)
    path.parent.mkdir(parents=True, exist_ok=True)
    kernels = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)[:25]
    lines = [f"{event.device_time_total / 1e3:9.2f} ms {event.count:7} calls  {event.key[:100]}" for event in kernels]
    path.write_text("\n".join([f"A prefill and {PROFILED_TOKENS} tokens", *lines, ""]))


def _load(folder: Path, bits: int | None, dtype: torch.dtype, image_side: int) -> tuple[PeftModel, Prompt]:
    model, processor = load_with_lora(folder, bits, dtype, finetune_vision_layers=False)
    image = picture(0, (image_side, image_side))
    return model, PromptBuilder(processor).encode([user(image, "What is in the picture?")])


def _memory_bandwidth(size: int) -> float:
    """Bytes per second, from copying a tensor of `size` bytes."""
    source = torch.ones(size // 4, device=DEVICE)
    target = torch.empty_like(source)
    copies = 10  # in one timing, so that the wait for the device does not count

    def copy() -> None:
        for _ in range(copies):
            target.copy_(source)

    with turns.alone():
        return 2 * size * copies / median_seconds(copy, repeats=3)


def _bytes_read_per_token(model: PeftModel) -> int:
    """The decoder's layers as they are stored, with their scales and adapters, and the head."""
    tensors = [*model.get_decoder().layers.state_dict().values(), model.get_output_embeddings().weight]
    return sum(tensor.nbytes for tensor in tensors)
