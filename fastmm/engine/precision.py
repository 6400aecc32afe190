"""The floating-point types that a model really computes in, given autocast, quantisation and TF32."""

import torch
from torch import Tensor

from fastmm.engine.model_runner import ModelRunner
from fastmm.utils import gpu

# The relative difference between two ways of running a model that rounding alone stays under.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.08}
INT8_TOLERANCE = 0.2  # its activations are quantised too, and which of them count as outliers depends on the batch


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype in which a matrix product with `tensor` runs, under the current autocast setting."""
    device = tensor.device.type
    if torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def precision(runner: ModelRunner) -> torch.dtype:
    """Return the coarsest floating-point type that the model computes in. int8 counts as bf16, and TF32 as fp16."""
    base = runner.structure.base
    dtypes = {base.dtype, compute_dtype(runner.structure.embedding_weight), torch.float32}
    if getattr(base, "is_loaded_in_4bit", False):
        dtypes.add(base.config.quantization_config.bnb_4bit_compute_dtype)
    if getattr(base, "is_loaded_in_8bit", False):
        dtypes.add(torch.bfloat16)
    if gpu.is_gpu(runner.device) and _uses_tf32():
        dtypes.add(torch.float16)
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def tolerance(runner: ModelRunner) -> float:
    """Return the relative difference in this model's hidden states that rounding can explain."""
    if getattr(runner.structure.base, "is_loaded_in_8bit", False):
        return INT8_TOLERANCE
    return TOLERANCE[precision(runner)]


def _uses_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    if hasattr(matmul, "fp32_precision"):
        return matmul.fp32_precision == "tf32"
    return matmul.allow_tf32
