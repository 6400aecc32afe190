"""Qwen3-TTS, built from transformers' modules. Its weights keep their published names.

The talker emits one frame of 16 codes at each step. It predicts code 0, which is the policy, and a small code predictor
samples the other 15. Every position has a text side and a codec side, whose embeddings are added.
"""

import inspect
import os
import shutil
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, PreTrainedModel, Qwen3Config, Qwen3Model
from transformers.activations import ACT2FN
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import ECAPA_TimeDelayNet

from fastmm.models.qwen3_tts.configuration import Published, Qwen3TTSConfig, decoder_config
from fastmm.models.qwen3_tts.vocoder import FOLDER, Vocoder
from fastmm.models.structure import NO_CODE, SPEAKER

RESERVED = 1024  # the last ids of the codec's vocabulary are not sounds
MASK = -1e4  # and not minus infinity, so that the entropy stays finite

# Qwen's defaults, for the settings that a published config leaves out.
_SAMPLING = {"do_sample": True, "temperature": 0.9, "top_k": 50, "top_p": 1.0}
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


class _Decoder(Qwen3Model):
    """A Qwen3 decoder that takes embeddings, and holds the given tables in place of `embed_tokens`."""

    _input_embed_layer = "codec_embedding"

    def __init__(self, config: Qwen3Config, attention: str | None, **tables: nn.Module) -> None:
        config._attn_implementation = attention
        super().__init__(config)
        del self.embed_tokens
        for name, table in tables.items():
            self.add_module(name, table)


class _CodePredictor(nn.Module):
    """A small decoder that runs along one frame. Each of codes 1 to 15 has its own embedding table and head."""

    def __init__(self, talker: Published, attention: str | None) -> None:
        super().__init__()
        config = decoder_config({"head_dim": 128, **talker["code_predictor_config"]})
        talker_width = talker["hidden_size"]
        others = range(talker["num_code_groups"] - 1)
        tables = nn.ModuleList(nn.Embedding(config.vocab_size, talker_width) for _ in others)
        self.model = _Decoder(config, attention, codec_embedding=tables)
        self.lm_head = nn.ModuleList(nn.Linear(config.hidden_size, config.vocab_size, bias=False) for _ in others)
        self.small_to_mtp_projection: nn.Module = nn.Identity()
        if config.hidden_size != talker_width:
            self.small_to_mtp_projection = nn.Linear(talker_width, config.hidden_size)

        keywords = inspect.signature(self.model.forward).parameters
        self._cache_keyword = "cache" if "cache" in keywords else "past_key_values"

    def step(self, inputs: Tensor, cache: DynamicCache) -> Tensor:
        """Append `(rows, tokens, talker width)` to `cache`, and return the last token's hidden state."""
        expected = cache.get_seq_length() + inputs.shape[1]
        embeddings = self.small_to_mtp_projection(inputs)
        output = self.model(inputs_embeds=embeddings, use_cache=True, **{self._cache_keyword: cache})
        # A decoder accepts any keyword, so only the cache itself shows whether it was used.
        if cache.get_seq_length() != expected:
            raise RuntimeError(
                f"Qwen3-TTS's code predictor did not fill the cache that it was given as {self._cache_keyword}=, so "
                "its codes would ignore the talker. Sample in eval mode. If the model is in eval mode, this release "
                "of transformers takes its cache in a way that fastmm does not know: install an earlier one."
            )
        return output.last_hidden_state[:, -1]


class _Talker(nn.Module):
    """The main decoder, with its text projection, its head for code 0 and the code predictor."""

    def __init__(self, config: Qwen3TTSConfig) -> None:
        super().__init__()
        published = config.talker_config
        attention = config._attn_implementation
        width = published["hidden_size"]
        text_width = published["text_hidden_size"]
        self.model = _Decoder(
            config.get_text_config(),
            attention,
            codec_embedding=nn.Embedding(published["vocab_size"], width),
            text_embedding=nn.Embedding(published["text_vocab_size"], text_width),
        )
        projection = OrderedDict(
            linear_fc1=nn.Linear(text_width, text_width),
            act_fn=ACT2FN[published.get("hidden_act", "silu")],
            linear_fc2=nn.Linear(text_width, width),
        )
        self.text_projection = nn.Sequential(projection)
        self.codec_head = nn.Linear(width, published["vocab_size"], bias=False)
        self.code_predictor = _CodePredictor(published, attention)


class Qwen3TTSForConditionalGeneration(PreTrainedModel, GenerationMixin):
    """A causal language model over frames, and a `FrameModel`."""

    config_class = Qwen3TTSConfig
    supports_gradient_checkpointing = _supports_sdpa = _supports_flash_attn = _supports_attention_backend = True
    early_steps = 2  # an utterance cannot end before it has this many frames

    def __init__(self, config: Qwen3TTSConfig) -> None:
        super().__init__(config)
        self.codes_per_frame = config.talker_config["num_code_groups"]
        self.end_code = config.talker_config["codec_eos_token_id"]
        self.talker = _Talker(config)
        if config.tts_model_type == "base":
            published = getattr(config, "speaker_encoder_config", None) or {}
            self.speaker_encoder = ECAPA_TimeDelayNet(SimpleNamespace(**_SPEAKER_ENCODER | published))
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        text_ids: Tensor | None = None,
        input_features: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        **_: object,
    ) -> CausalLMOutputWithPast:
        """Return the logits of each next frame's code 0. The first three arguments are those of `embed`."""
        inputs = self.embed(input_ids, text_ids, input_features)
        output = self.talker.model(
            inputs_embeds=inputs, attention_mask=attention_mask, position_ids=position_ids, use_cache=False
        )
        return CausalLMOutputWithPast(logits=self.talker.codec_head(output.last_hidden_state))

    def embed(self, codes: Tensor, text_ids: Tensor | None = None, input_features: Tensor | None = None) -> Tensor:
        """Add the embeddings of the codec side and the text side.

        `codes` is `(rows, tokens)` for a prompt, and `(rows, tokens, 16)` for frames, whose text side is padding.
        """
        talker = self.talker
        if codes.ndim == 2:
            codes = codes[..., None]
        first, *others = codes.unbind(2)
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
        """Return the speaker vector of a `(1, time, 128)` log-mel spectrogram."""
        return self.speaker_encoder(input_features)

    def logit_bias(self, early: bool) -> Tensor:
        """Return `(vocabulary,)`, which masks the ids that are not sounds, and the end code while it is `early`."""
        bias = torch.zeros(self.talker.codec_head.out_features, device=self.talker.codec_head.weight.device)
        bias[-RESERVED:] = MASK
        bias[self.end_code] = MASK if early else 0
        return bias

    @property
    def predictor(self) -> _CodePredictor:
        """The module that `complete_frames` runs."""
        return self.talker.code_predictor

    def complete_frames(self, hidden: Tensor, first: Tensor, draw: Callable[[int, Tensor], Tensor]) -> Tensor:
        """Return `(rows, 16)` frames, from the talker's hidden state and code 0. `draw(n, logits)` samples code `n`."""
        predictor = self.predictor
        codes = [first]
        cache = DynamicCache(config=predictor.model.config)
        inputs = torch.stack([hidden, self.talker.model.codec_embedding(first).to(hidden)], 1)
        for table, head in zip(predictor.model.codec_embedding, predictor.lm_head, strict=True):
            state = predictor.step(inputs.to(self.dtype), cache)
            codes.append(draw(len(codes), head(state)))
            inputs = table(codes[-1])[:, None]
        return torch.stack(codes, 1)

    def default_settings(self) -> dict[str, Any]:
        """Return the checkpoint's own sampling settings for code 0."""
        defaults = {**_SAMPLING, "repetition_penalty": 1.05, "max_new_tokens": 2048}
        return {name: self._configured(name, default) for name, default in defaults.items()}

    def split_settings(self, settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the sampling settings for code 0, which `settings` alone decide, and those for the other codes.

        The other codes are no part of the policy. They follow the `subtalker_*` settings, or else the checkpoint's.
        """
        first = {"pad_token_id": self.end_code, **settings, "eos_token_id": self.end_code}
        others = {"pad_token_id": 0}
        for name, default in _SAMPLING.items():
            key = f"subtalker_{name.replace('do_', 'do')}"
            others[name] = first.pop(key, self._configured(key, default))
        return first, others

    def _configured(self, name: str, default: object) -> Any:
        value = getattr(self.generation_config, name, None)
        return default if value is None else value

    def freeze_all_but_the_policy(self) -> None:
        """Freeze what has no bearing on code 0's log-probs, and the speaker encoder, so that voices stay the same."""
        self.predictor.requires_grad_(False)
        self.predictor.model.codec_embedding.requires_grad_(True)  # the talker reads each frame through these
        if hasattr(self, "speaker_encoder"):
            self.speaker_encoder.requires_grad_(False)

    @property
    def vocoder(self) -> Vocoder:
        """The vocoder, loaded on first use. It is no submodule, so it is never trained, quantised or saved."""
        if "_vocoder" not in vars(self):
            self._vocoder = Vocoder(self.fastmm_source.folder() / FOLDER, self.device)
        return self._vocoder

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: object, **kwargs: object) -> None:
        """Save the weights, and the published files that Qwen's own package needs beside them."""
        super().save_pretrained(save_directory, *args, **kwargs)
        self.copy_published_files(Path(save_directory))

    def copy_published_files(self, folder: Path) -> None:
        """Copy all but the weights unchanged, because Qwen's own package reads them with another transformers."""
        source = self.fastmm_source.folder()
        if folder.resolve() == source.resolve():
            return
        shutil.copytree(source / FOLDER, folder / FOLDER, copy_function=shutil.copyfile, dirs_exist_ok=True)
        for file in (*source.glob("*.json"), *source.glob("*.txt")):
            if not file.name.startswith(("model.", "trainer_state")):
                shutil.copyfile(file, folder / file.name)

    def generate(self, *args: object, **kwargs: object) -> NoReturn:
        """Refuse, because transformers' sampling loop knows nothing of frames."""
        raise NotImplementedError("This model speaks. Use fastmm.speech.speak(model, tokenizer, rows).")

    def get_input_embeddings(self) -> nn.Module:
        """Return the embedding table of code 0."""
        return self.talker.model.codec_embedding

    def get_output_embeddings(self) -> nn.Module:
        """Return the head that predicts code 0."""
        return self.talker.codec_head
