"""Qwen3-TTS's vocoder, which turns frames into sound. It is Qwen3-Omni's decoder with different input layers."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as omni
from transformers.models.qwen3_omni_moe.configuration_qwen3_omni_moe import Qwen3OmniMoeCode2WavConfig

from fastmm.models.qwen3_tts.configuration import Published, rope_parameters
from fastmm.utils.random_state import keeping_random_state

FOLDER = "speech_tokenizer"  # where a checkpoint keeps the codec


class Vocoder:
    """The decoding half of a checkpoint's codec, in float32."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        if not (folder / "model.safetensors").exists():
            raise FileNotFoundError(
                f"{folder} has no model.safetensors. Copy that folder from the published checkpoint."
            )
        published = json.loads((folder / "config.json").read_text())
        self.sample_rate: int = published["output_sample_rate"]
        with safe_open(folder / "model.safetensors", "pt") as file:
            names = [name for name in file.offset_keys() if name.startswith("decoder.")]
            weights = {name.removeprefix("decoder."): file.get_tensor(name).float() for name in names}
        with keeping_random_state():  # building the layers draws random numbers
            self._net = _build_network(published["decoder_config"], weights).to(device).eval()

    @torch.no_grad()
    def decode(self, frames: Sequence[Sequence[int]]) -> np.ndarray:
        """Return mono float32 samples. Decoding runs in chunks, so only the result grows with the length."""
        codes = torch.tensor(frames, device=self._net.device).T[None]
        with torch.autocast(codes.device.type, enabled=False):
            return self._net.chunked_decode(codes)[0, 0].cpu().numpy()


class _ProjectedTransformer(omni.Qwen3OmniMoeCode2WavTransformerModel):
    """Qwen3-Omni's transformer, with a convolution and a projection before it, and a projection after."""

    def __init__(self, config: Qwen3OmniMoeCode2WavConfig, code_width: int, latent_width: int) -> None:
        super().__init__(config)
        self.pre_conv = omni.Qwen3OmniMoeCausalConvNet(code_width, latent_width, 3)
        self.input_proj = nn.Linear(latent_width, config.hidden_size)
        self.output_proj = nn.Linear(config.hidden_size, latent_width)

    def forward(self, inputs_embeds: Tensor) -> BaseModelOutputWithPast:
        latents = self.pre_conv(inputs_embeds.mT).mT
        output = super().forward(inputs_embeds=self.input_proj(latents), use_cache=False)
        output.last_hidden_state = self.output_proj(output.last_hidden_state)
        return output


def _build_network(published: Published, weights: Mapping[str, Tensor]) -> omni.Qwen3OmniMoeCode2Wav:
    known = {*vars(Qwen3OmniMoeCode2WavConfig()), "head_dim"} - {"dtype"}
    settings = {name: published[name] for name in known & published.keys()}
    settings["rope_parameters"] = rope_parameters(published)

    # The convolutions work at the latent width, and the transformer, which is replaced, at its own.
    outer_settings = {**settings, "hidden_size": published["latent_dim"], "num_hidden_layers": 0}
    net = omni.Qwen3OmniMoeCode2Wav(Qwen3OmniMoeCode2WavConfig(**outer_settings))
    net.pre_transformer = _ProjectedTransformer(
        Qwen3OmniMoeCode2WavConfig(**settings), published["codebook_dim"], published["latent_dim"]
    )
    for module in net.modules():
        if isinstance(module, omni.Qwen3OmniMoeCausalTransConvNet):
            module.left_pad = 0  # Qwen3-Omni trims both ends, and Qwen3-TTS only the last

    table = _code_table(weights, net.config.num_quantizers)
    net.code_embedding = nn.Embedding.from_pretrained(table)
    state = {"code_embedding.weight": table}
    for name, weight in weights.items():
        if not name.startswith("quantizer."):
            state[name.replace("pre_conv.", "pre_transformer.pre_conv.")] = weight
    net.load_state_dict(state)
    return net


def _code_table(weights: Mapping[str, Tensor], count: int) -> Tensor:
    """Stack the projected entries of all `count` codebooks.

    They are multiplied by `count`, because Qwen3-Omni takes the mean of a frame's entries and Qwen3-TTS their sum.
    """
    codebooks = [("rvq_first", 0), *(("rvq_rest", layer) for layer in range(count - 1))]
    tables = []
    for quantizer, layer in codebooks:
        book = f"quantizer.{quantizer}.vq.layers.{layer}._codebook"
        usage = weights[f"{book}.cluster_usage"].clamp(min=1e-5)
        entries = weights[f"{book}.embedding_sum"] / usage[:, None]
        projection = weights[f"quantizer.{quantizer}.output_proj.weight"][:, :, 0]  # a convolution of width 1
        tables.append(entries @ projection.T)
    return count * torch.cat(tables)
