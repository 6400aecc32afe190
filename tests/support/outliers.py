"""Tiny checkpoints whose activations pass fp16's limit, while every weight is an ordinary fp16 number."""

import torch

from support import oracle

# By the end of a weight's name. An MLP's hidden layer reaches some 1e5, and the output of each branch more.
GAINS = {
    **dict.fromkeys(("v_proj.weight", "linear_attn.norm.weight", "up_proj.weight", "up_proj.linear.weight"), 512),
    **dict.fromkeys(("o_proj.weight", "out_proj.weight", "fc1.weight", "fc2.weight"), 256),
    **dict.fromkeys(("gate_proj.weight", "gate_proj.linear.weight", "gate_up_proj"), 128),
    **dict.fromkeys(("down_proj.weight", "down_proj.linear.weight", "down_proj"), 4),
}
POST_NORM_GAIN = 30_000  # Gemma's branches end in a norm, whose weights decide the size of the residual stream


@torch.no_grad()
def plant(source, folder, **config):
    """Copy a checkpoint into `folder`, with outliers in the blocks of its decoder and of its vision encoder."""
    model, processor = oracle.load_plain(source, **config)
    generator = torch.Generator().manual_seed(0)
    has_post_norms = model.config.model_type.startswith("gemma")
    for name, weight in model.named_parameters():
        if (".layers." in name or ".blocks." in name) and "audio" not in name:
            weight *= next((gain for end, gain in GAINS.items() if name.endswith(end)), 1)
            if has_post_norms and name.endswith(("attention_layernorm.weight", "post_feedforward_layernorm.weight")):
                weight.fill_(POST_NORM_GAIN)
            if name.endswith("q_norm.weight"):  # Gemma 4 leaves it to these to keep attention's logits small
                weight *= 0.25
            if name.endswith(("o_proj.bias", "down_proj.bias", "fc2.bias")):
                weight.normal_(std=10_000, generator=generator)
        weight.copy_(weight.half())  # so that fp16 and fp32 load the same numbers
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
