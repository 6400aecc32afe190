"""One 4-bit decoder layer with LoRA, beside bitsandbytes + PEFT: the bytes that it saves for its backward.

    python benchmarks/layer.py

The layer is Qwen3's at the shape of a 2B model, in bf16. Bytes are those of the distinct activations that autograd
keeps, leaving weights aside, and are the same on any device. `gpu_check.py` times the same layer.
"""

import tempfile
from collections.abc import Callable, Mapping

import peft
import torch
import transformers
from measure import DEVICE, machine, table
from peft import PeftModel

from fastmm import FastModel
from fastmm.models.loading.quantization import bitsandbytes_config, keep_weights_trainable

TOKENS = 256
LAYER_2B = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


def one_layer_models(
    shape: Mapping[str, int], bits: int, dtype: torch.dtype, adapter_dtype: torch.dtype
) -> tuple[PeftModel, PeftModel]:
    """The same quantised one-layer model with LoRA: as bitsandbytes + PEFT run it, and with fastmm's kernels."""
    options = {"dtype": dtype, "device_map": DEVICE, "quantization_config": bitsandbytes_config(bits, dtype)}
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.Qwen3Config(**shape, num_hidden_layers=1, vocab_size=8)
        transformers.Qwen3ForCausalLM(config).save_pretrained(folder)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
        ours = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    keep_weights_trainable(theirs)
    theirs = peft.get_peft_model(theirs, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    ours = FastModel.get_peft_model(ours, r=16, use_gradient_checkpointing=False).train()
    for weight in (*theirs.parameters(), *ours.parameters()):
        if weight.requires_grad:
            weight.data = weight.data.to(adapter_dtype)
    return theirs, ours


def layer_forward(model: PeftModel, tokens: int, dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    """A function that runs the model's layer on random hidden states."""
    decoder = model.get_base_model().model
    hidden = torch.randn(1, tokens, model.config.hidden_size, device=DEVICE, dtype=dtype, requires_grad=True)
    rotary = decoder.rotary_emb(hidden, torch.arange(tokens, device=DEVICE)[None])
    return lambda: decoder.layers[0](hidden, position_embeddings=rotary)


def saved_bytes_per_token(model: PeftModel) -> float:
    forward = layer_forward(model, TOKENS, torch.bfloat16)
    saved: dict[int, torch.Tensor] = {}  # by address. Holding each tensor keeps its address from being used again.

    def note(tensor: torch.Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        forward()
    for weight in model.parameters():
        saved.pop(weight.untyped_storage().data_ptr(), None)
    return sum(tensor.untyped_storage().nbytes() for tensor in saved.values()) / TOKENS


def main() -> None:
    lines = []
    for adapter_dtype in (torch.bfloat16, torch.float32):
        theirs, ours = map(saved_bytes_per_token, one_layer_models(LAYER_2B, 4, torch.bfloat16, adapter_dtype))
        lines.append((adapter_dtype, f"{theirs / 1e3:.1f} kB", f"{ours / 1e3:.1f} kB", f"{ours / theirs:.0%}"))
    print(machine(), table(("Adapter", "bitsandbytes + PEFT, per token", "fastmm", "Share"), lines), sep="\n\n")


if __name__ == "__main__":
    main()
