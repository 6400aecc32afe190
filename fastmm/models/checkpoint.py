"""What a name holds: its architecture, its processor, and any adapter on top."""

import copy
import json
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import transformers
from accelerate import init_empty_weights
from huggingface_hub import snapshot_download
from peft import PeftConfig
from transformers.utils import find_adapter_config_file

from fastmm.modalities import MEDIA
from fastmm.stack import V5, dtype_keyword


@dataclass(frozen=True)
class Location:
    """A hub name or a folder, and how to fetch from it."""

    name: str
    access: dict[str, Any] = field(repr=False)  # token, revision, cache_dir, local_files_only


@dataclass(frozen=True)
class Checkpoint:
    weights: Location
    adapter: Location | None
    trust_remote_code: bool

    @classmethod
    def find(cls, location: Location, trust_remote_code: bool) -> "Checkpoint":
        if find_adapter_config_file(location.name, **location.access) is None:
            return cls(location, None, trust_remote_code)
        config = PeftConfig.from_pretrained(location.name, **location.access)
        if not config.base_model_name_or_path:
            raise ValueError(
                f"The adapter in {location.name} does not name its base model. "
                "Set base_model_name_or_path in its adapter_config.json."
            )
        base = Location(config.base_model_name_or_path, {**location.access, "revision": config.revision})
        return cls(base, location, trust_remote_code)

    @cached_property
    def config(self) -> Any:
        """An Omni checkpoint holds a thinker, a talker and a vocoder. This is the thinker's, which alone is loaded."""
        if self.is_omni and not V5:
            raise ValueError(f"{self.weights.name} is an Omni model, which fastmm trains on transformers 5. Upgrade.")
        config = self.stored_config.thinker_config if self.is_omni else self.stored_config
        if hasattr(self.stored_config, "quantization_config"):
            config.quantization_config = self.stored_config.quantization_config
        if config.is_encoder_decoder:
            raise ValueError(
                f"{self.weights.name} is an encoder-decoder model ({config.model_type}). "
                "GRPO trains decoder-only models: choose one of those."
            )
        return config

    @property
    def multimodal(self) -> bool:
        if self.is_speech:
            return False  # it has a tokenizer, and no processor
        return self.model_class is not transformers.AutoModelForCausalLM or any(
            hasattr(self.config, f"{part}_config") for part in ("vision", *MEDIA)
        )

    @cached_property
    def model_class(self) -> Any:
        if self.is_speech:
            return import_module("fastmm.models.qwen3_tts.modeling").Qwen3TTSForConditionalGeneration
        remote = getattr(self.config, "auto_map", None) or {}
        for name in ("AutoModelForImageTextToText", "AutoModelForMultimodalLM"):
            auto = getattr(transformers, name, None)
            if auto and (type(self.config) in auto._model_mapping or name in remote):
                return auto
        return transformers.AutoModelForCausalLM

    def file(self, name: str) -> Path | None:
        return _file(self.weights, name)

    def weight_files(self) -> list[Path]:
        index = self.file("model.safetensors.index.json")
        names = set(json.loads(index.read_text())["weight_map"].values()) if index else {"model.safetensors"}
        return [path for path in map(self.file, sorted(names)) if path]

    def skeleton(self) -> Any:
        """The model without its weights."""
        with init_empty_weights():
            if self.is_speech:
                return self.model_class(copy.deepcopy(self.config))
            return self.model_class.from_config(self.config, trust_remote_code=self.trust_remote_code)

    def load_model(self, **options: Any) -> Any:
        if "dtype" in options:
            options[dtype_keyword()] = options.pop("dtype")
        if self.is_speech:
            model, report = self._load(self.model_class, self.weights, output_loading_info=True, **options)
            if missing := sorted(report["missing_keys"]):
                raise ValueError(f"{self.weights.name} lacks {missing[0]} ({len(missing)} weights). Fetch it again.")
            model.fastmm_source = self
            model.freeze_all_but_the_policy()
            return model
        if not self.is_omni:
            return self._load(self.model_class, self.weights, **options)
        thinker = self.model_class._model_mapping[type(self.config)]
        expected = [r"^(talker|token2wav|code2wav)\.", *(thinker._keys_to_ignore_on_load_unexpected or ())]
        with mock.patch.object(thinker, "_keys_to_ignore_on_load_unexpected", expected):
            return self._load(thinker, self.weights, config=self.config, **options)

    @property
    def is_omni(self) -> bool:
        return hasattr(self.stored_config, "thinker_config")

    @cached_property
    def is_speech(self) -> bool:
        """Qwen3-TTS, which transformers does not have."""
        access = {key: value for key, value in self.weights.access.items() if value is not None}
        stored = transformers.PretrainedConfig.get_config_dict(self.weights.name, **access)[0]
        if stored.get("model_type") == "qwen3_tts" and not V5:
            raise ValueError(f"{self.weights.name} is a speech model, which fastmm trains on transformers 5. Upgrade.")
        return stored.get("model_type") == "qwen3_tts"

    @cached_property
    def stored_config(self) -> Any:
        return self._load(self.model_class.config_class if self.is_speech else transformers.AutoConfig, self.weights)

    def folder(self) -> Path:
        """With every file in it."""
        if Path(self.weights.name).is_dir():
            return Path(self.weights.name)
        return Path(snapshot_download(self.weights.name, **self.weights.access))

    def load_processor(self) -> Any:
        """The adapter's own processor if it has one, since it may hold another chat template or image size."""
        if self.is_speech:
            return self._load(transformers.Qwen2Tokenizer, self.weights)
        auto = transformers.AutoProcessor if self.multimodal else transformers.AutoTokenizer
        files = ["processor_config.json", "preprocessor_config.json"] if self.multimodal else ["tokenizer_config.json"]
        if self.adapter is not None and any(_file(self.adapter, file) for file in files):
            return self._load(auto, self.adapter)
        return self._load(auto, self.weights)

    def _load(self, loader: Any, location: Location, **options: Any) -> Any:
        access = {key: value for key, value in location.access.items() if value is not None}
        return loader.from_pretrained(location.name, trust_remote_code=self.trust_remote_code, **access, **options)


def _file(location: Location, file: str) -> Path | None:
    found = transformers.utils.cached_file(
        location.name, file, _raise_exceptions_for_missing_entries=False, **location.access
    )
    return None if found is None else Path(found)
