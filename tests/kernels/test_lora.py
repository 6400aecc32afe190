"""Each kernel and its reference implementation, against bitsandbytes + PEFT and against fp64, on odd shapes."""

import copy
import math

import bitsandbytes as bnb
import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from fastmm.kernels import layer_ops, lora
from fastmm.kernels.lora import Adapter, Projection, dequantized, project, triton_ops
from fastmm.models.quantization import keep_weights_trainable, quantized_weight

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FORMATS = ["nf4", "nf4 double", "fp4", "fp4 double", "int8"]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
ACTIVATIONS = {"silu": torch.nn.SiLU(), "gelu_tanh": torch.nn.GELU("tanh")}


@pytest.fixture(params=["torch", "triton"], scope="module")
def ops(request):
    return layer_ops if request.param == "torch" else triton_ops()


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


def both_ways(ops, form, inputs, outputs, dtype):
    torch.manual_seed(0)
    with torch.compiler.set_stance("force_eager"):  # bitsandbytes would compile its code for odd widths, each time
        layer = quantised(form, inputs, outputs, dtype)
        return dequantized([quantized_weight(layer)], dtype, ops), by_bitsandbytes(layer, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMATS)
def test_dequantisation_is_bit_identical_to_bitsandbytes(ops, form, dtype):
    found, expected = both_ways(ops, form, 192, 173, dtype)  # more than two blocks of scales
    assert torch.equal(found.view(torch.uint8), expected.view(torch.uint8))


@given(
    form=st.sampled_from(FORMATS), inputs=st.integers(3, 131), outputs=st.integers(2, 40), dtype=st.sampled_from(DTYPES)
)
def test_dequantisation_of_any_shape(ops, form, inputs, outputs, dtype):
    # By value: for odd widths, bitsandbytes gives FP4's zero the other sign.
    assert torch.equal(*both_ways(ops, form, inputs, outputs, dtype))


def outputs_and_gradients(function, x, matrices):
    x = x.detach().requires_grad_()
    output = function(x)
    weights = torch.arange(output.numel(), device=DEVICE).view(output.shape).remainder(7) / 4 - 0.75
    return [tensor.double() for tensor in (output, *torch.autograd.grad(output, [x, *matrices], weights.to(output)))]


def assert_within_twice(found, theirs, exact):
    for ours, own, truth in zip(found, theirs, exact, strict=True):
        assert (ours - truth).norm() <= 2 * (own - truth).norm()


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", ["nf4 double", "fp4", "int8"])
def test_lora_is_within_twice_the_error_of_bitsandbytes_and_peft(ops, form, dtype, activation):
    """Three projections of one input, two of them adapted; with an activation, of a gated input."""
    torch.manual_seed(0)
    width, sizes = 192, (37, 70, 13)
    layers = torch.nn.ModuleDict(
        {name: quantised(form, width, size, dtype, name != "b") for name, size in zip("abc", sizes, strict=True)}
    )
    dense = [by_bitsandbytes(layer, torch.float32).double() for layer in layers.values()]
    layers.is_loaded_in_4bit, layers.is_loaded_in_8bit = form != "int8", form == "int8"
    settings = peft.LoraConfig(r=5, lora_alpha=7.5, target_modules=["a", "c"], init_lora_weights=False)
    peft.inject_adapter_in_model(settings, layers)
    matrices = [weight for weight in layers.parameters() if weight.requires_grad]
    for matrix in matrices:
        matrix.data = matrix.data.to(dtype)
    bases = [getattr(layer, "base_layer", layer) for layer in layers.values()]
    x = torch.randn(3, 11, width * (2 if activation else 1), device=DEVICE).to(dtype)

    def gated(x):
        return ACTIVATIONS[activation](x[..., :width]) * x[..., width:] if activation else x

    precise = [matrix.detach().double().requires_grad_() for matrix in matrices]

    def in_fp64(x):
        weights = [dense[0] + 1.5 * precise[1] @ precise[0], dense[1], dense[2] + 1.5 * precise[3] @ precise[2]]
        return torch.cat(
            [gated(x) @ w.T + (0 if base.bias is None else base.bias) for w, base in zip(weights, bases, strict=True)],
            -1,
        )

    adapters = [Adapter(*matrices[:2], 1.5), None, Adapter(*matrices[2:], 1.5)]
    projections = [
        Projection(quantized_weight(base), base.bias, adapter) for base, adapter in zip(bases, adapters, strict=True)
    ]
    assert_within_twice(
        outputs_and_gradients(lambda x: project(x, projections, activation, ops), x, matrices),
        outputs_and_gradients(lambda x: torch.cat([layer(gated(x)) for layer in layers.values()], -1), x, matrices),
        outputs_and_gradients(in_fp64, x.double(), precise),
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("norm_class", "offset"), [(LlamaRMSNorm, 0.0), (Gemma3RMSNorm, 1.0)])
def test_the_norms_backward_is_within_twice_autograds_error(ops, norm_class, offset, dtype):
    torch.manual_seed(0)
    norm = norm_class(77, eps=1e-3).to(DEVICE, dtype)
    norm.weight.data.normal_()
    x, grad = (torch.randn(19, 77, device=DEVICE).to(dtype) for _ in range(2))
    precise, x = x.double().requires_grad_(), x.requires_grad_()
    in_fp64 = torch.nn.functional.rms_norm(precise, [77], offset + norm.weight.double(), 1e-3)
    found = ops.rms_norm_backward(x.detach(), norm.weight.detach(), grad, offset, 1e-3)
    assert_within_twice(
        [found], torch.autograd.grad(norm(x), x, grad), torch.autograd.grad(in_fp64, precise, grad.double())
    )


def test_no_dequantised_weight_is_kept_for_the_backward(ops):
    layer, sizes = quantised("nf4 double", 128, 256, torch.float32), []
    adapter = Adapter(*(torch.randn(shape, device=DEVICE, requires_grad=True) for shape in ((2, 128), (256, 2))), 1.0)
    x = torch.randn(3, 128, device=DEVICE, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda _: None):
        project(x, [Projection(quantized_weight(layer), None, adapter)], ops=ops)
    assert sorted(sizes) == sorted(map(math.prod, [(3, 128), (3, 2), (2, 128), (256, 2)]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_first_use_check_accepts_the_triton_kernels(said, dtype):
    assert lora.checked_ops.__wrapped__(torch.device(DEVICE), dtype) is triton_ops() and not said


def test_the_first_use_check_replaces_a_wrong_kernel_and_says_so(said, monkeypatch):
    monkeypatch.setattr(triton_ops(), "gate", lambda both, name: 1.01 * layer_ops.gate(both, name))
    assert lora.checked_ops.__wrapped__(torch.device(DEVICE), torch.float32) is layer_ops
    assert len(said) == 1 and "gated activation kernel disagrees" in said[0]
