"""Qwen3-TTS, from transformers' modules. Its weights keep their published names.

The talker emits one frame of 16 codes at each step. It predicts code 0, which is the policy, and a small predictor
draws the other 15. Every position has a text side and a codec side, whose embeddings are added.
"""

import copy
import os
import shutil
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel, Qwen3Config, Qwen3Model
from transformers.activations import ACT2FN
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import ECAPA_TimeDelayNet

from fastmm.modalities import NO_CODE, SPEAKER
from fastmm.models.qwen3_tts.vocoder import FOLDER, Vocoder

RESERVED = 1024  # the last ids of the codec's vocabulary are not sounds
MASK = -1e4  # and not minus infinity, so that the entropy stays finite
_SHAPE = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_OPTIONAL = ("hidden_act", "max_position_embeddings", "rms_norm_eps", "attention_bias", "attention_dropout")
_SPEAKER_ENCODER = {
    "mel_dim": 128,
    "enc_channels": [512, 512, 512, 512, 1536],
    "enc_kernel_sizes": [5, 3, 3, 3, 1],
    "enc_dilations": [1, 2, 3, 4, 1],
    "enc_attention_channels": 128,
    "enc_res2net_scale": 8,
    "enc_se_channels": 128,
    "enc_dim": 1024,
}


class Qwen3TTSConfig(PreTrainedConfig):
    """Its parts stay the dicts that were published, and so are saved as they were."""

    model_type = "qwen3_tts"

    def get_text_config(self, *args: Any, **kwargs: Any) -> Any:
        if "talker_config" not in vars(self):
            return self
        if "_talker" not in vars(self):
            self._talker = _decoder_config(self.talker_config)
        return self._talker

    def to_dict(self) -> dict[str, Any]:
        published = copy.copy(self)
        published.__dict__.pop("_talker", None)
        return PreTrainedConfig.to_dict(published)


def _decoder_config(published: Mapping[str, Any]) -> Any:
    """The talker's three position axes always agree, which makes its M-RoPE the ordinary one."""
    if published.get("use_sliding_window"):
        raise ValueError("This Qwen3-TTS config has use_sliding_window on, which no published one does.")
    return Qwen3Config(
        **{name: published[name] for name in (*_SHAPE, "num_key_value_heads", *_OPTIONAL) if name in published},
        head_dim=published.get("head_dim", published["hidden_size"] // published["num_attention_heads"]),
        rope_parameters={"rope_type": "default", "rope_theta": float(published.get("rope_theta", 10_000))},
    )


class _Decoder(Qwen3Model):
    _input_embed_layer = "codec_embedding"

    def __init__(self, config: Any, attention: str | None, **tables: nn.Module) -> None:
        config._attn_implementation = attention
        super().__init__(config)
        del self.embed_tokens
        for name, table in tables.items():
            self.add_module(name, table)


class _Predictor(nn.Module):
    def __init__(self, talker: Mapping[str, Any], attention: str | None) -> None:
        super().__init__()
        config, width = _decoder_config({"head_dim": 128, **talker["code_predictor_config"]}), talker["hidden_size"]
        others = range(talker["num_code_groups"] - 1)
        tables = nn.ModuleList(nn.Embedding(config.vocab_size, width) for _ in others)
        self.model = _Decoder(config, attention, codec_embedding=tables)
        self.lm_head = nn.ModuleList(nn.Linear(config.hidden_size, config.vocab_size, bias=False) for _ in others)
        same = config.hidden_size == width
        self.small_to_mtp_projection = nn.Identity() if same else nn.Linear(width, config.hidden_size)


class _Talker(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        own, attention = config.talker_config, config._attn_implementation
        width, text_width = own["hidden_size"], own["text_hidden_size"]
        self.model = _Decoder(
            config.get_text_config(),
            attention,
            codec_embedding=nn.Embedding(own["vocab_size"], width),
            text_embedding=nn.Embedding(own["text_vocab_size"], text_width),
        )
        first, second = nn.Linear(text_width, text_width), nn.Linear(text_width, width)
        activation = ACT2FN[own.get("hidden_act", "silu")]
        self.text_projection = nn.Sequential(OrderedDict(linear_fc1=first, act_fn=activation, linear_fc2=second))
        self.codec_head = nn.Linear(width, own["vocab_size"], bias=False)
        self.code_predictor = _Predictor(own, attention)


class Qwen3TTSForConditionalGeneration(PreTrainedModel, GenerationMixin):
    """A causal language model over frames, and a `FrameModel`."""

    config_class = Qwen3TTSConfig
    supports_gradient_checkpointing = _supports_sdpa = _supports_flash_attn = _supports_attention_backend = True
    early_steps = 2  # an utterance cannot end before it has this many frames

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.codes_per_frame = config.talker_config["num_code_groups"]
        self.end_code = config.talker_config["codec_eos_token_id"]
        self.talker = _Talker(config)
        if config.tts_model_type == "base":
            settings = SimpleNamespace(**_SPEAKER_ENCODER | (getattr(config, "speaker_encoder_config", None) or {}))
            self.speaker_encoder = ECAPA_TimeDelayNet(settings)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        text_ids: Tensor | None = None,
        input_features: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        **_: Any,
    ) -> Any:
        inputs = self.embed(input_ids, text_ids, input_features)
        output = self.talker.model(
            inputs_embeds=inputs, attention_mask=attention_mask, position_ids=position_ids, use_cache=False
        )
        return CausalLMOutputWithPast(logits=self.talker.codec_head(output.last_hidden_state))

    def embed(self, codes: Tensor, text_ids: Tensor | None = None, input_features: Tensor | None = None) -> Tensor:
        """`codes` is `(rows, tokens)` for a prompt, and `(rows, tokens, 16)` for frames, whose text side is padding."""
        talker = self.talker
        first, *others = codes.unbind(2) if codes.ndim == 3 else [codes]
        codec = talker.model.codec_embedding(first.clamp(min=0)) * (first > NO_CODE)[..., None]
        for table, code in zip(talker.code_predictor.model.codec_embedding, others, strict=False):
            codec = codec + table(code)
        if input_features is not None:
            voice = self.get_audio_features(input_features)[:, None].to(codec)
            codec = torch.where((first == SPEAKER)[..., None], voice, codec)
        if text_ids is None:
            text_ids = first.new_full((1, 1), self.config.tts_pad_token_id)
        return codec + talker.text_projection(talker.model.text_embedding(text_ids))

    def get_audio_features(self, input_features: Tensor) -> Tensor:
        """The speaker vector of a `(1, time, 128)` log-mel spectrogram."""
        return self.speaker_encoder(input_features)

    def logit_bias(self, early: bool) -> Tensor:
        bias = torch.zeros(self.talker.codec_head.out_features, device=self.talker.codec_head.weight.device)
        bias[-RESERVED:] = MASK
        bias[self.end_code] = MASK if early else 0
        return bias

    @property
    def predictor(self) -> Any:
        return self.talker.code_predictor

    def other_codes(self, hidden: Tensor, first: Tensor, draw: Callable[[int, Tensor], Tensor]) -> Tensor:
        predictor = self.predictor
        codes: list[Tensor] = []
        cache = DynamicCache(config=predictor.model.config)
        inputs = torch.stack([hidden, self.talker.model.codec_embedding(first).to(hidden)], 1)
        for table, head in zip(predictor.model.codec_embedding, predictor.lm_head, strict=True):
            inputs = predictor.small_to_mtp_projection(inputs.to(self.dtype))
            state = predictor.model(inputs_embeds=inputs, cache=cache, use_cache=True).last_hidden_state[:, -1]
            codes.append(draw(1 + len(codes), head(state)))
            inputs = table(codes[-1])[:, None]
        return torch.stack(codes, 1)

    def freeze_all_but_the_policy(self) -> None:
        """What has no bearing on code 0's log-probs stays as it is, and so does the meaning of a voice."""
        predictor = self.predictor
        for part in (predictor, getattr(self, "speaker_encoder", predictor)):
            part.requires_grad_(False)
        predictor.model.codec_embedding.requires_grad_(True)

    @property
    def vocoder(self) -> Vocoder:
        """Loaded on first use. It is no submodule, so it is never trained, quantised or saved with the weights."""
        if "_vocoder" not in vars(self):
            self._vocoder = Vocoder(self.fastmm_source.folder() / FOLDER, self.device)
        return self._vocoder

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, *args, **kwargs)
        self.copy_published_files(Path(save_directory))

    def copy_published_files(self, folder: Path) -> None:
        """All but the weights, as they came: the makers' package reads them with another version of transformers."""
        source = self.fastmm_source.folder()
        if folder.resolve() == source.resolve():
            return
        shutil.copytree(source / FOLDER, folder / FOLDER, copy_function=shutil.copyfile, dirs_exist_ok=True)
        for file in (*source.glob("*.json"), *source.glob("*.txt")):
            if not file.name.startswith(("model.", "trainer_state")):
                shutil.copyfile(file, folder / file.name)

    def generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("This model speaks. Use fastmm.speech.speak(model, tokenizer, rows).")

    def get_input_embeddings(self) -> nn.Module:
        return self.talker.model.codec_embedding

    def get_output_embeddings(self) -> nn.Module:
        return self.talker.codec_head
