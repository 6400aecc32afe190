"""Qwen3-TTS's config, and the Qwen3 configs of the two decoders that it describes."""

import copy
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig, Qwen3Config

Published = Mapping[str, Any]  # one section of a published config.json

# The settings that have the same name and meaning in a Qwen3 config.
_DECODER_SETTINGS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "hidden_act",
    "max_position_embeddings",
    "rms_norm_eps",
    "attention_bias",
    "attention_dropout",
)


class Qwen3TTSConfig(PreTrainedConfig):
    """The config of a whole checkpoint. Its sections stay the dicts that were published, and are saved as they were."""

    model_type = "qwen3_tts"

    def get_text_config(self, *args: object, **kwargs: object) -> PreTrainedConfig:
        """Return the talker's config. It is built once, because transformers stores settings on it."""
        if "talker_config" not in vars(self):
            return self
        if "_talker" not in vars(self):
            self._talker = decoder_config(self.talker_config)
        return self._talker

    def to_dict(self) -> dict[str, Any]:
        """Return the published settings, without the config that `get_text_config` derives from them."""
        published = copy.copy(self)
        if "_talker" in vars(published):
            del published._talker
        return PreTrainedConfig.to_dict(published)


def decoder_config(published: Published) -> Qwen3Config:
    """Translate the talker's or the code predictor's section.

    The talker's three position axes always agree, which makes its M-RoPE the ordinary RoPE.
    """
    if published.get("use_sliding_window"):
        raise ValueError("This Qwen3-TTS config has use_sliding_window on, which no published one does.")
    settings = {name: published[name] for name in _DECODER_SETTINGS if name in published}
    head_dim = published.get("head_dim", published["hidden_size"] // published["num_attention_heads"])
    return Qwen3Config(**settings, head_dim=head_dim, rope_parameters=rope_parameters(published))


def rope_parameters(published: Published) -> dict[str, str | float]:
    """Return a section's RoPE settings in the form that transformers' configs take."""
    return {"rope_type": "default", "rope_theta": float(published.get("rope_theta", 10_000))}
