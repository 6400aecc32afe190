"""Choices that depend on the machine: dtype, device and attention backend."""

import torch
from accelerate import PartialState
from torch import Tensor, nn
from transformers import TrainingArguments, utils
from transformers.integrations import sdpa_attention

from fastmm.models.loading import xformers
from fastmm.models.structure import ModelStructure
from fastmm.utils import gpu
from fastmm.utils.logging import warn_once
from fastmm.utils.patching import Function, on_demand, patch

AMPERE = 8  # the first generation of GPUs with bf16 and flash attention
_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_GROUPED_HEADS = on_demand(
    "transformers.integrations.sdpa_attention.use_gqa_in_sdpa",
    "Keep SDPA from its math kernel, whose memory is quadratic, on a GPU or in a dtype without flash attention.",
)


def is_bfloat16_supported() -> bool:
    """Say whether this machine computes in bf16 natively. A T4 and most CPUs only emulate it, slowly."""
    if gpu.is_available():
        return gpu.card(gpu.default_device()).generation >= AMPERE
    return torch.cpu._is_avx512_bf16_supported()


def choose_dtype(requested: torch.dtype | str | None) -> torch.dtype:
    """Return the dtype to compute in: the requested one if it runs here, and by default the fastest."""
    if requested is None or requested == "auto":
        if is_bfloat16_supported():
            return torch.bfloat16
        if gpu.is_available():
            return torch.float16
        return torch.float32
    dtype = _DTYPES.get(str(requested).removeprefix("torch."))
    if dtype is None:
        raise ValueError(f"dtype={requested!r} cannot be trained in. Use None, or one of {', '.join(_DTYPES)}.")
    if dtype == torch.bfloat16 and gpu.is_available() and not is_bfloat16_supported():
        warn_once("This GPU has no bfloat16, so the model is loaded in float16.")
        return torch.float16
    return dtype


def avoid_quadratic_attention() -> None:
    """Where flash attention cannot run, as on a T4, have transformers repeat grouped keys itself.

    Given grouped keys, SDPA may otherwise choose its math kernel, whose memory grows with the square of the length.
    """
    # A release without this function always repeats them.
    patch(sdpa_attention, "use_gqa_in_sdpa", _GROUPED_HEADS, _use_gqa_in_sdpa, optional=True)


def _use_gqa_in_sdpa(use_gqa: Function, attention_mask: Tensor | None, key: Tensor, *args: object) -> bool:
    if gpu.is_gpu(key.device) and (key.dtype == torch.float32 or gpu.card(key.device).generation < AMPERE):
        return False
    return use_gqa(attention_mask, key, *args)


def suit_arguments(args: TrainingArguments, model: nn.Module) -> None:
    """Change the `TrainingArguments` that this machine cannot run with."""
    if args.n_gpu > 1 and not ModelStructure(model).placement.is_split:  # as on Kaggle
        warn_once(
            f"{args.n_gpu} GPUs are visible, and one process trains on one. To use them all, load and train inside a "
            "function and call fastmm.launch(function), or start the script with `accelerate launch`.",
        )
    use_one_gpu(args)


def use_one_gpu(args: TrainingArguments) -> None:
    """Keep a trainer that sees several GPUs from copying the model to them with DataParallel at every step."""
    args._n_gpu = min(args.n_gpu, 1)


def default_device_map() -> dict[str, torch.device]:
    """Return the device map that puts the whole model on this process's own device."""
    if torch.cuda.is_available():
        return {"": PartialState().device}
    return {"": torch.device("cpu")}


def choose_attention(requested: str | None, dtype: torch.dtype) -> str | None:
    """Return `requested`, or SDPA if it cannot run here. None leaves the choice to transformers."""
    if requested == xformers.NAME:
        problem = xformers.try_to_register(default_device_map()[""], dtype)
        if problem is not None:
            warn_once(f"attn_implementation='xformers' does not run here ({problem}). SDPA runs instead.")
            return "sdpa"
    if requested is None or not requested.startswith("flash_attention_"):
        return requested
    generation = requested.removeprefix("flash_attention_")
    is_available = getattr(utils, f"is_flash_attn_{generation}_available", None)
    if is_available is not None and is_available() and is_bfloat16_supported():  # both begin with Ampere
        return requested
    warn_once(f"attn_implementation={requested!r} is not installed or does not run on this device. SDPA runs instead.")
    return "sdpa"
