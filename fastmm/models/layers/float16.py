"""Running a model of any family in fp16 without overflow.

The residual stream and the norms are in fp32. The products, attention and the KV cache are in fp16. A product that
writes to the stream returns fp32 (see `wide.py`). The model runs under autocast, so a layer that is not named
here computes as it does in any trainer. No weight changes, and no module is replaced.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from fastmm.models.layers.linear import base_layer, is_quantized
from fastmm.models.layers.wide import IN_FP32, NARROW, WIDE, WideExpertsForward, WideForward, in_float16
from fastmm.models.structure import ModelStructure
from fastmm.utils.scoped import Override, override_attrs

Arguments = tuple[object, ...]
Options = dict[str, object]

# What transformers calls the last product of a branch: in attention or a recurrent layer, and in an MLP.
_MIXER_OUTPUTS = ("o_proj", "out_proj", "proj", "dense", "c_proj", "wo", "projection_layer")
_MLP_OUTPUTS = ("down_proj", "fc2", "linear_fc2", "w2", "dense_4h_to_h", "fc_out", "output_linear")
BRANCH_OUTPUTS = frozenset((*_MIXER_OUTPUTS, *_MLP_OUTPUTS, "per_layer_projection"))
# The norms that begin a branch. These return fp16. Any other returns fp32, and autocast casts that again.
BRANCH_NORMS = ("input_layernorm", "pre_feedforward_layernorm", "norm1", "norm2", "layer_norm1", "layer_norm2")
_TORCH_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)  # these refuse an input that is wider than their weights


def prevent_overflow(model: nn.Module, trains_in_fp16: bool = False) -> None:
    """Install the casts, if the model has fp16 weights or will train in fp16. Call it again after adding an adapter."""
    structure = ModelStructure(model)
    decoder = structure.decoder
    if not (trains_in_fp16 or isinstance(decoder.forward, _AutocastForward) or _has_fp16_weights(decoder)):
        return
    media_modules = () if structure.frames else structure.media_modules.values()  # speech bypasses their forward
    for part in (decoder, *media_modules):
        _wrap(part, _AutocastForward, part)
        for block in _blocks(part):
            _widen_block(block)
        for module in part.modules():
            if isinstance(module, _TORCH_NORMS):
                _wrap(module, _Float32Forward, module)
    for encoder in structure.encoders if media_modules else ():
        _widen_encoder(encoder)
    if hasattr(decoder, "altup_projections"):
        _widen_altup(decoder)
    _narrow(getattr(decoder, "norm", None))
    _wrap(structure.head, _AutocastForward, structure.head)


class _AutocastForward:
    """The `forward` of a decoder, an encoder, a projector or a head. It switches autocast on if the caller has not."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self.module = module
        self.__wrapped__ = forward

    def __call__(self, *args: object, **kwargs: object) -> Any:
        x = _first_tensor(args, kwargs)
        if x is None or x.is_meta or torch.is_autocast_enabled(x.device.type):
            return self.__wrapped__(*args, **kwargs)
        if x.dtype != torch.float16 and not _has_fp16_weights(self.module):  # the model is held in another dtype
            return self.__wrapped__(*args, **kwargs)
        with torch.autocast(x.device.type, torch.float16, cache_enabled=False):  # a CUDA graph outlives a cache
            return self.__wrapped__(*args, **kwargs)


class _Float32Forward:
    """A method of a small module, such as a norm, that computes in fp32 on copies of its weights."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self.module = module
        self.__wrapped__ = forward
        setattr(module, IN_FP32, True)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        x = _first_tensor(args, kwargs)
        if x is None or not in_float16(x):
            return self.__wrapped__(*args, **kwargs)
        copies: list[Override] = []
        for part in self.module.modules():
            if not is_quantized(part):
                weights = {name: _cast(weight, torch.float32) for name, weight in part._parameters.items()}
                copies.append((part, "_parameters", weights))
        args = tuple(_cast(value, torch.float32) for value in args)
        kwargs = {name: _cast(value, torch.float32) for name, value in kwargs.items()}
        with override_attrs(copies), torch.autocast(x.device.type, enabled=False):
            return self.__wrapped__(*args, **kwargs)


def _first_tensor(args: Arguments, kwargs: Options) -> Tensor | None:
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)


def _has_fp16_weights(module: nn.Module) -> bool:
    return any(weight.dtype == torch.float16 for weight in module.parameters())


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Find the residual blocks: the outermost members of a list that have a branch."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and any(list(_branch_outputs(branch)) for branch in child.children()):
            yield child
        else:
            yield from _blocks(child)


def _branch_outputs(module: nn.Module) -> Iterator[nn.Module]:
    """Find the last products of branches."""
    for name, child in module.named_children():
        if name in BRANCH_OUTPUTS:
            yield child
        elif name != "router":  # its `proj` gives the experts' scores
            yield from _branch_outputs(child)


def _widen_block(block: nn.Module) -> None:
    _pre_hook(block, _stream_to_fp32)
    for layer in _branch_outputs(block):
        _widen(layer)
    if hasattr(block, "per_layer_input_gate"):  # Gemma's, which reads the stream with no norm between
        _widen(block.get_submodule("per_layer_input_gate"))
    for module in block.modules():
        if "down_proj" in module._modules:  # an fp32 activation makes `activation * up` fp32 too
            _hook(getattr(module, "act_fn", getattr(module, "activation_fn", None)), _to_fp32)
        experts = module.get_base_layer() if isinstance(module, LoraLayer) else module
        if hasattr(experts, "is_transposed"):  # which transformers sets on the experts that it has products for
            _wrap(module, WideExpertsForward)

    for name in BRANCH_NORMS:
        _narrow(getattr(block, name, None))
    joins_stream = hasattr(block, "post_feedforward_layernorm")  # then the norm after attention ends a branch
    feeds_experts = any(hasattr(child, "experts") for child in block.children())  # they are summed in that norm's dtype
    if not (joins_stream or feeds_experts):
        _narrow(getattr(block, "post_attention_layernorm", None))


def _widen(module: nn.Module) -> None:
    """Make a linear layer wide, or each one inside a wrapper. A base layer stays wide if its LoRA is unloaded."""
    if isinstance(base_layer(module), nn.Linear):
        setattr(base_layer(module), WIDE, True)
        for layer in {module, base_layer(module)}:
            _wrap(layer, WideForward, layer)
    elif not isinstance(module, LoraLayer):
        for child in module.children():
            _widen(child)


def _widen_encoder(encoder: nn.Module) -> None:
    """Run an encoder's input and pooling layers in fp32. Its output may take the dtype that its stream starts in."""
    has_batch_norm = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in encoder.modules())
    for name, module in encoder.named_modules():
        is_convolution = isinstance(module, nn.Conv2d) and not has_batch_norm  # whose fp16 statistics refuse fp32
        is_pooler = name == "pooler" and not list(module.parameters())  # it averages the stream by a product
        is_conformer_attention = hasattr(module, "per_dim_scale")  # it masks its logits with -1e9
        if is_convolution or is_pooler or is_conformer_attention:
            _wrap(module, _Float32Forward, module)
        elif name.rpartition(".")[2] == "patch_embedder":
            _hook(module, _to_fp32)


def _widen_altup(decoder: nn.Module) -> None:
    """Run Gemma 3n's AltUp in fp32. It mixes several residual streams, which it holds in the embeddings' dtype."""
    for module in decoder.modules():
        altup = getattr(module, "altup", None)
        if altup is not None:
            for method in ("predict", "correct", "forward"):
                _wrap(altup, _Float32Forward, altup, method=method)
    for name in ("altup_projections", "altup_unembed_projections"):
        _widen(decoder.get_submodule(name))
    _pre_hook(decoder, _embeddings_to_fp32)
    _hook(decoder.get_submodule("embed_tokens"), _to_fp32)
    _hook(getattr(decoder, "rotary_emb", None), _to_fp16)  # or the keys would become fp32


def _wrap(module: nn.Module, wrapper: type, *arguments: object, method: str = "forward") -> None:
    """Put `wrapper` around a module's method, once. The kernels of `fused.py` stay outermost."""
    owner: object = module
    if hasattr(getattr(module, method), "fallback"):
        owner, method = getattr(module, method), "fallback"
    function = getattr(owner, method)
    if not isinstance(function, wrapper):
        setattr(owner, method, wrapper(*arguments, function))


def _narrow(norm: object) -> None:
    if isinstance(norm, nn.Module):
        setattr(norm, NARROW, True)
        _hook(norm, _to_fp16)


def _hook(module: object, hook: Callable[..., object]) -> None:
    if isinstance(module, nn.Module) and hook not in module._forward_hooks.values():
        module.register_forward_hook(hook)


def _pre_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    if hook not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(hook, with_kwargs=True)


def _cast(value: object, dtype: torch.dtype) -> object:
    """Cast a tensor, or a tuple of them, under fp16 autocast."""
    if type(value) is tuple:
        return tuple(_cast(part, dtype) for part in value)
    if isinstance(value, Tensor) and value.is_floating_point() and in_float16(value):
        return value.to(dtype)
    return value


def _to_fp32(module: nn.Module, args: object, output: object) -> object:
    return _cast(output, torch.float32)


def _to_fp16(module: nn.Module, args: object, output: object) -> object:
    return _cast(output, torch.float16)


def _stream_to_fp32(block: nn.Module, args: Arguments, kwargs: Options) -> tuple[Arguments, Options]:
    if args:
        return (_cast(args[0], torch.float32), *args[1:]), kwargs
    if "hidden_states" in kwargs:
        return args, {**kwargs, "hidden_states": _cast(kwargs["hidden_states"], torch.float32)}
    return args, kwargs


def _embeddings_to_fp32(decoder: nn.Module, args: Arguments, kwargs: Options) -> tuple[Arguments, Options]:
    """Upcast `inputs_embeds`. `_cast` would not, because autocast is not on yet."""
    embeddings = kwargs.get("inputs_embeds")
    if isinstance(embeddings, Tensor) and embeddings.dtype == torch.float16:
        return args, {**kwargs, "inputs_embeds": embeddings.float()}
    return args, kwargs
