"""Qwen3-TTS's frames, to sound. Its decoder is Qwen3-Omni's, with another way in."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as omni
from transformers.models.qwen3_omni_moe.configuration_qwen3_omni_moe import Qwen3OmniMoeCode2WavConfig

FOLDER = "speech_tokenizer"


class Vocoder:
    def __init__(self, folder: Path, device: torch.device) -> None:
        if not (folder / "model.safetensors").exists():
            raise FileNotFoundError(
                f"{folder} has no model.safetensors. Copy that folder from the published checkpoint."
            )
        published = json.loads((folder / "config.json").read_text())
        self.sample_rate: int = published["output_sample_rate"]
        with safe_open(folder / "model.safetensors", "pt") as file:
            names = (name for name in file.offset_keys() if name.startswith("decoder."))
            weights = {name.removeprefix("decoder."): file.get_tensor(name).float() for name in names}
        with torch.random.fork_rng([]):
            self._net = _network(published["decoder_config"], weights).to(device).eval()

    @torch.no_grad()
    def decode(self, frames: Sequence[Sequence[int]]) -> np.ndarray:
        """Mono float32. Long ones are decoded in chunks, so only the result grows with the length."""
        codes = torch.tensor(frames, device=self._net.device).T[None]
        with torch.autocast(codes.device.type, enabled=False):
            return self._net.chunked_decode(codes)[0, 0].cpu().numpy()


class _WayIn(omni.Qwen3OmniMoeCode2WavTransformerModel):
    """The transformer, with a convolution and a projection before it, and a projection after."""

    def __init__(self, config: Any, code_width: int, latent_width: int) -> None:
        super().__init__(config)
        self.pre_conv = omni.Qwen3OmniMoeCausalConvNet(code_width, latent_width, 3)
        self.input_proj = nn.Linear(latent_width, config.hidden_size)
        self.output_proj = nn.Linear(config.hidden_size, latent_width)

    def forward(self, inputs_embeds: Tensor) -> Any:
        output = super().forward(inputs_embeds=self.input_proj(self.pre_conv(inputs_embeds.mT).mT), use_cache=False)
        output.last_hidden_state = self.output_proj(output.last_hidden_state)
        return output


def _network(published: Mapping[str, Any], weights: dict[str, Tensor]) -> Any:
    known = {field.name for field in fields(Qwen3OmniMoeCode2WavConfig)} & published.keys() - {"dtype"}
    settings = {name: published[name] for name in (*known, "head_dim") if name in published}
    settings["rope_parameters"] = {"rope_type": "default", "rope_theta": float(published.get("rope_theta", 10_000))}
    outer = {**settings, "hidden_size": published["latent_dim"], "num_hidden_layers": 0}
    net = omni.Qwen3OmniMoeCode2Wav(Qwen3OmniMoeCode2WavConfig(**outer))
    net.pre_transformer = _WayIn(
        Qwen3OmniMoeCode2WavConfig(**settings), published["codebook_dim"], published["latent_dim"]
    )
    for module in net.modules():
        if isinstance(module, omni.Qwen3OmniMoeCausalTransConvNet):
            module.left_pad = 0  # Qwen3-Omni trims both ends, and Qwen3-TTS only the last
    table = _code_table(weights, net.config.num_quantizers)
    net.code_embedding = nn.Embedding.from_pretrained(table)
    own = {
        name.replace("pre_conv.", "pre_transformer.pre_conv."): weight
        for name, weight in weights.items()
        if not name.startswith("quantizer.")
    }
    net.load_state_dict({**own, "code_embedding.weight": table})
    return net


def _code_table(weights: Mapping[str, Tensor], count: int) -> Tensor:
    """Every codebook's projected entries, times their number: Qwen3-Omni takes the mean where a sum is wanted."""
    tables = []
    for part, layer in (("rvq_first", 0), *(("rvq_rest", layer) for layer in range(count - 1))):
        book = f"quantizer.{part}.vq.layers.{layer}._codebook"
        entries = weights[f"{book}.embedding_sum"] / weights[f"{book}.cluster_usage"].clamp(min=1e-5)[:, None]
        tables.append(entries @ weights[f"quantizer.{part}.output_proj.weight"][:, :, 0].T)
    return count * torch.cat(tables)
