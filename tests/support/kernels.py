"""What the tests of the kernels share."""

import copy

import bitsandbytes as bnb
import torch

from fastmm.models.loading.quantization import keep_weights_trainable

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FORMATS = ["nf4", "nf4 double", "fp4", "fp4 double", "int8"]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def quantised(form, inputs, outputs, dtype, bias=False):
    if form == "int8":
        layer = bnb.nn.Linear8bitLt(inputs, outputs, bias, has_fp16_weights=False)
    else:
        layer = bnb.nn.Linear4bit(
            inputs, outputs, bias, dtype, compress_statistics="double" in form, quant_type=form[:3]
        )
    layer.weight.data = (torch.randn(outputs, inputs) * torch.rand(outputs, 1) / inputs**0.5).to(dtype)
    if bias:
        layer.bias.data = layer.bias.data.to(dtype)
    keep_weights_trainable(layer)
    return layer.to(DEVICE)


def by_bitsandbytes(layer, dtype):
    if isinstance(layer, bnb.nn.Linear8bitLt):
        return bnb.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB).to(dtype)
    state = copy.copy(layer.weight.quant_state)
    state.dtype = dtype
    return bnb.functional.dequantize_4bit(layer.weight.data, state)


def draw(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def assert_rounds_to(found, exact, dtype):
    """`exact` is in fp64, from the same inputs. A kernel may lose a little more than one rounding to `dtype`."""
    assert found.shape == exact.shape
    assert (found.double() - exact).norm() <= max(1e-5, torch.finfo(dtype).eps) * exact.norm()
