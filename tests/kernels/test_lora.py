"""Each kernel and its reference implementation, against bitsandbytes + PEFT and against fp64, on odd shapes."""

import math

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from fastmm.kernels.layer_ops import Norm, rms_norm, rms_norm_backward
from fastmm.kernels.lora import Adapter, Projection, project
from fastmm.kernels.weights import dequantized
from fastmm.models.loading.quantization import stored_weight
from support.kernels import DEVICE, DTYPES, FORMATS, by_bitsandbytes, quantised

ACTIVATIONS = {"silu": torch.nn.SiLU(), "gelu_tanh": torch.nn.GELU("tanh")}


def both_ways(form, inputs, outputs, dtype):
    torch.manual_seed(0)
    with torch.compiler.set_stance("force_eager"):  # bitsandbytes would compile its code for odd widths, each time
        layer = quantised(form, inputs, outputs, dtype)
        return dequantized([stored_weight(layer)], dtype), by_bitsandbytes(layer, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMATS)
def test_dequantisation_is_bit_identical_to_bitsandbytes(implementation, form, dtype):
    found, expected = both_ways(form, 192, 173, dtype)  # more than two blocks of scales
    assert torch.equal(found.view(torch.uint8), expected.view(torch.uint8))


@given(
    form=st.sampled_from(FORMATS), inputs=st.integers(3, 131), outputs=st.integers(2, 40), dtype=st.sampled_from(DTYPES)
)
def test_dequantisation_of_any_shape(implementation, form, inputs, outputs, dtype):
    # By value: for odd widths, bitsandbytes gives FP4's zero the other sign.
    assert torch.equal(*both_ways(form, inputs, outputs, dtype))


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
def test_lora_is_within_twice_the_error_of_bitsandbytes_and_peft(implementation, form, dtype, activation):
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
        Projection(stored_weight(base), base.bias, adapter) for base, adapter in zip(bases, adapters, strict=True)
    ]
    assert_within_twice(
        outputs_and_gradients(lambda x: project(x, projections, activation), x, matrices),
        outputs_and_gradients(lambda x: torch.cat([layer(gated(x)) for layer in layers.values()], -1), x, matrices),
        outputs_and_gradients(in_fp64, x.double(), precise),
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("norm_class", "offset"), [(LlamaRMSNorm, 0.0), (Gemma3RMSNorm, 1.0)])
def test_the_norms_backward_is_within_twice_autograds_error(implementation, norm_class, offset, dtype):
    torch.manual_seed(0)
    norm = norm_class(77, eps=1e-3).to(DEVICE, dtype)
    norm.weight.data.normal_()
    x, grad = (torch.randn(19, 77, device=DEVICE).to(dtype) for _ in range(2))
    precise, x = x.double().requires_grad_(), x.requires_grad_()
    in_fp64 = torch.nn.functional.rms_norm(precise, [77], offset + norm.weight.double(), 1e-3)
    found = rms_norm_backward(x.detach(), grad, Norm(norm.weight.detach(), offset, 1e-3))
    assert_within_twice(
        [found], torch.autograd.grad(norm(x), x, grad), torch.autograd.grad(in_fp64, precise, grad.double())
    )


def test_no_dequantised_weight_is_kept_for_the_backward(implementation):
    layer, sizes = quantised("nf4 double", 128, 256, torch.float32), []
    adapter = Adapter(*(torch.randn(shape, device=DEVICE, requires_grad=True) for shape in ((2, 128), (256, 2))), 1.0)
    x = torch.randn(3, 128, device=DEVICE, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda _: None):
        project(x, [Projection(stored_weight(layer), None, adapter)])
    assert sorted(sizes) == sorted(map(math.prod, [(3, 128), (3, 2), (2, 128), (256, 2)]))


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_a_wide_product_passes_the_limit_of_fp16_in_each_row_alone(implementation, activation):
    torch.manual_seed(0)
    base = quantised("nf4 double", 192, 37, torch.float16, True)
    weight = by_bitsandbytes(base, torch.float16).double()
    down, up = (torch.randn(shape, device=DEVICE).div(8).requires_grad_() for shape in ((5, 192), (37, 5)))
    sizes = torch.tensor([[0.1], [1.0], [3e3 if activation else 1e6]], device=DEVICE)
    x = torch.randn(3, 384 if activation else 192, device=DEVICE) * sizes
    x = x.half() if activation else x
    per_row = sizes.pow(-2 if activation else -1)  # brings the rows to one size, as a norm would

    def exact(x):
        x = x.double()
        if activation:
            x = ACTIVATIONS[activation](x[:, :192]) * x[:, 192:]
        return (x @ (weight + 1.5 * up.double() @ down.double()).T + base.bias) * per_row

    def wide(x):
        projection = Projection(stored_weight(base), base.bias, Adapter(down, up, 1.5))
        return project(x, [projection], activation, wide=True) * per_row

    assert (exact(x) / per_row).abs().max() > 65_504
    found, expected = (outputs_and_gradients(function, x, [down, up]) for function in (wide, exact))
    for ours, truth in zip(found, expected, strict=True):
        assert (ours - truth).norm() < 3e-3 * truth.norm()
    assert ((found[0] - expected[0]).norm(dim=1) < 3e-3 * expected[0].norm(dim=1)).all()
    assert torch.equal(wide(x)[0], wide(x[[0, 1, 1]])[0])


def test_a_norm_of_an_fp32_stream_can_return_fp16(implementation):
    rows, weight = 1e6 * torch.randn(3, 70, device=DEVICE), torch.randn(70, device=DEVICE).half()
    expected = rows.double() / rows.double().square().mean(1, keepdim=True).sqrt() * (1 + weight.double())
    torch.testing.assert_close(rms_norm(rows, Norm(weight, 1.0, 1e-6, torch.float16)), expected.half())


@pytest.mark.parametrize("scales", [(2.0, 2.0, 2.0), (0.5, 2.0, 3.0), (0.5, None, 3.0)])
def test_stacked_adapters_keep_their_own_ranks_and_scales(implementation, scales):
    torch.manual_seed(0)
    layers = [quantised("nf4 double", 192, size, torch.float32, False) for size in (37, 70, 13)]
    x = torch.randn(2, 5, 192, device=DEVICE)
    matrices, projections, merged = [], [], []
    for layer, rank, scale in zip(layers, (2, 5, 3), scales, strict=True):
        weight, adapter = by_bitsandbytes(layer, torch.float32).double(), None
        if scale is not None:
            down, up = (torch.randn(s, device=DEVICE, requires_grad=True) for s in [(rank, 192), (len(weight), rank)])
            matrices += [down, up]
            weight, adapter = weight + scale * up.double() @ down.double(), Adapter(down, up, scale)
        merged.append(weight)
        projections.append(Projection(stored_weight(layer), None, adapter))

    found = outputs_and_gradients(lambda x: project(x, projections), x, matrices)
    exact = outputs_and_gradients(lambda x: x.double() @ torch.cat(merged).T, x, matrices)
    for ours, truth in zip(found, exact, strict=True):
        assert (ours - truth).norm() <= 1e-5 * truth.norm()
