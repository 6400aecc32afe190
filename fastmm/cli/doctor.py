"""`fastmm doctor`: what a bug report needs."""

import os
import platform
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version

import torch

import fastmm
from fastmm.kernels import logprobs, lora
from fastmm.kernels.logit_tiles import LogitTransform
from fastmm.models.hardware import choose_dtype
from fastmm.patches.grpo.patch import applied_edits
from fastmm.patches.rewriter.ast_edits import PatchError

_PACKAGES = ("torch", "transformers", "trl", "peft", "accelerate", "datasets", "bitsandbytes", "triton", "av")
_OPTIONAL = ("flash-attn", "flash-linear-attention", "xformers", "vllm", "liger-kernel", "unsloth", "unsloth_zoo")


def examine() -> tuple[str, bool]:
    """The report, and whether all is well."""
    installed = {name: _version(name) for name in (*_PACKAGES, *_OPTIONAL)}
    lines = [f"fastmm {fastmm.__version__}, Python {platform.python_version()}, {platform.platform()}"]
    lines.append(
        ", ".join(f"{name} {found or 'MISSING'}" for name, found in installed.items() if found or name in _PACKAGES)
    )
    dtype = choose_dtype(None)
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())] or [torch.device("cpu")]
    lines += ["", *map(_describe, devices), f"Default dtype: {dtype}"]
    patches, patched = _patches()
    kernels, passed = _kernels(devices[0], dtype)
    return "\n".join([*lines, "", *patches, "", *kernels]), patched and passed


def _version(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None


def _describe(device: torch.device) -> str:
    if device.type == "cpu":
        return f"Device: CPU, {os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}. No GPU is visible."
    card = torch.cuda.get_device_properties(device)
    size = f"{card.total_memory / 2**30:.0f} GiB"
    return f"Device {device}: {card.name}, sm_{card.major}{card.minor}, {size}, CUDA {torch.version.cuda}"


def _patches() -> tuple[list[str], bool]:
    try:
        import_module("trl.trainer.grpo_trainer")
    except (PatchError, ImportError) as error:
        return [f"Patches: NOT APPLIED. {error}"], False
    file, applied = applied_edits()
    lines = [f"  {'applied' if done else 'NOT APPLIED'}: {name}" for name, done in applied.items()]
    return [f"Patches, with their source in {file}", *lines], all(applied.values())


def _kernels(device: torch.device, dtype: torch.dtype) -> tuple[list[str], bool]:
    where = f"on {device}"
    if device.type == "cpu":
        where = "under Triton's interpreter, since on a CPU their PyTorch twins do the work"
        if _version("triton") is None:
            return ["Kernels: Triton is not installed, and on a CPU it is not needed."], True
    problems = {"log-probs": logprobs.self_check(device, dtype, LogitTransform()), **lora.self_check(device, dtype)}
    lines = [
        f"  {name}: {'FAILED, ' + problem if problem else 'matches PyTorch'}" for name, problem in problems.items()
    ]
    return [f"Kernels, checked in {dtype} {where}", *lines], not any(problems.values())
