"""Finding out what a hub name or a folder holds, and loading its config, processor and weights."""

import copy
import hashlib
import inspect
import json
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import transformers
from accelerate import init_empty_weights
from huggingface_hub import snapshot_download
from peft import PeftConfig
from transformers import PretrainedConfig, PreTrainedModel, ProcessorMixin
from transformers.utils import cached_file, extract_commit_hash, find_adapter_config_file

from fastmm.media import MEDIA
from fastmm.models.adapter.record import RECORD_NAME, AdapterRecord, BaseWeights
from fastmm.models.loading.quiet import load_config_quietly, transient_progress_bars
from fastmm.utils import patching
from fastmm.utils.hf_compat import Processor, dtype_keyword, thinker_config_registered
from fastmm.utils.logging import warn_once

# Some audio decoders, such as Audio Flamingo, are listed only among the sequence-to-sequence models.
_AUTO_CLASSES = (
    "AutoModelForImageTextToText",
    "AutoModelForMultimodalLM",
    "AutoModelForCausalLM",
    "AutoModelForSeq2SeqLM",
)
_OMNI_SPEECH_WEIGHTS = r"^(talker|token2wav|code2wav)\."
_FINGERPRINT_SAMPLES = 256  # of 1 KB each, from each shard


@dataclass(frozen=True)
class Location:
    """A hub name or a folder, and how to fetch from it."""

    name: str
    access: dict[str, Any] = field(repr=False)  # token, revision, subfolder, cache_dir, local_files_only

    @property
    def given_access(self) -> dict[str, Any]:
        """The entries of `access` that are set, so that transformers' defaults hold for the others."""
        return {key: value for key, value in self.access.items() if value is not None}

    def file(self, name: str) -> Path | None:
        """Return a file's local path, fetching it if need be, or None if there is no such file."""
        found = cached_file(self.name, name, _raise_exceptions_for_missing_entries=False, **self.given_access)
        return None if found is None else Path(found)


@dataclass(frozen=True)
class ModelSource:
    """A model's weights, and the adapter on top of them if there is one. Nothing is read until it is needed."""

    weights: Location
    adapter: Location | None
    trust_remote_code: bool
    record: AdapterRecord | None = None  # the adapter's, unless another program or an early fastmm saved it

    @classmethod
    def find(cls, location: Location, trust_remote_code: bool) -> "ModelSource":
        """Describe what `location` holds. If that is an adapter, the weights are those of its base model."""
        if Path(location.name).is_dir() and location.access.get("subfolder"):
            folder = Path(location.name, location.access["subfolder"])
            location = Location(str(folder), {**location.access, "subfolder": None})
        if find_adapter_config_file(location.name, **location.given_access) is None:
            return cls(location, None, trust_remote_code)
        config = PeftConfig.from_pretrained(location.name, **location.given_access)
        if not config.base_model_name_or_path:
            raise ValueError(
                f"The adapter in {location.name} does not name its base model. "
                "Set base_model_name_or_path in its adapter_config.json."
            )
        record_file = location.file(RECORD_NAME)
        record = AdapterRecord.read(record_file) if record_file else None
        trained_on = BaseWeights()
        if record is not None and record.base_name == config.base_model_name_or_path:
            trained_on = record.base
        source = cls(_locate_base(location, config, trained_on), location, trust_remote_code, record)
        if trained_on.fingerprint and source.identity.fingerprint != trained_on.fingerprint:
            warn_once(
                f"The weights in {source.weights.name} are not those that the adapter in {location.name} was "
                "trained on. If those are elsewhere now, set base_model_name_or_path in its adapter_config.json."
            )
        return source

    @cached_property
    def identity(self) -> BaseWeights:
        """The fingerprint or commit of the weights, which tells them from later ones of the same name."""
        if Path(self.weights.name).is_dir():
            folder = str(Path(self.weights.name).resolve())
            return BaseWeights(folder, _fingerprint(self.weight_files()))
        commit = extract_commit_hash(str(self.weights.file("config.json")), None)
        return BaseWeights(revision=commit, subfolder=self.weights.access.get("subfolder"))

    def note_override(self, trained: str, loaded: str) -> None:
        """Warn that one of the user's arguments differs from what the adapter was trained with."""
        if self.adapter is not None and self.record is not None:
            warn_once(
                f"The adapter in {self.adapter.name} was trained {trained}, and is loaded {loaded}, as you asked."
            )

    @cached_property
    def _config_json(self) -> dict[str, Any]:
        return PretrainedConfig.get_config_dict(self.weights.name, **self.weights.given_access)[0]

    @property
    def is_speech(self) -> bool:
        """Whether this is Qwen3-TTS, which transformers does not have."""
        if self._config_json.get("model_type") != "qwen3_tts":
            return False
        if not hasattr(transformers, "PreTrainedConfig"):  # the class that its config is built on
            raise ValueError(f"{self.weights.name} is a speech model, which fastmm trains on transformers 5. Upgrade.")
        return True

    @property
    def is_omni(self) -> bool:
        """Whether this is an Omni checkpoint, which holds a thinker, a talker and a vocoder."""
        return hasattr(self.stored_config, "thinker_config")

    @property
    def is_quantized(self) -> bool:
        """Whether the weights are stored quantised."""
        return hasattr(self.config, "quantization_config")

    @property
    def multimodal(self) -> bool:
        """Whether the checkpoint has a processor, and not only a tokenizer."""
        if self.is_speech:
            return False
        if self.model_class is not transformers.AutoModelForCausalLM:
            return True
        return any(hasattr(self.config, f"{part}_config") for part in ("vision", *MEDIA))

    @cached_property
    def stored_config(self) -> PretrainedConfig:
        """The whole of config.json."""
        if self.is_speech:
            return self._load(self.model_class.config_class, self.weights)
        return load_config_quietly(partial(self._load, transformers.AutoConfig, self.weights))

    @cached_property
    def config(self) -> PretrainedConfig:
        """The config of the model that is trained. Of an Omni checkpoint, only the thinker is loaded."""
        config = self.stored_config
        if self.is_omni:
            if not hasattr(transformers, "AutoModelForMultimodalLM"):
                raise ValueError(
                    f"{self.weights.name} is an Omni model, which fastmm trains on transformers 5. Upgrade."
                )
            config = config.thinker_config
        if hasattr(self.stored_config, "quantization_config"):
            config.quantization_config = self.stored_config.quantization_config
        if config.is_encoder_decoder:
            raise ValueError(
                f"{self.weights.name} is an encoder-decoder model ({config.model_type}). "
                "GRPO trains decoder-only models: choose one of those."
            )
        return config

    @cached_property
    def model_class(self) -> type[PreTrainedModel]:
        """The class that loads the model, which is usually one of transformers' auto classes."""
        if self.is_speech:
            from fastmm.models.qwen3_tts.modeling import Qwen3TTSForConditionalGeneration

            return Qwen3TTSForConditionalGeneration
        if self.config.model_type.endswith("_thinker"):  # not every release has an auto class for it
            return getattr(transformers, type(self.config).__name__.replace("Config", "ForConditionalGeneration"))
        remote_classes = getattr(self.config, "auto_map", None) or {}
        for name in _AUTO_CLASSES:
            auto_class = getattr(transformers, name, None)
            if auto_class is None:
                continue
            if name in remote_classes:
                return auto_class
            if type(self.config) in auto_class._model_mapping:
                self._require_language_model(auto_class._model_mapping[type(self.config)])
                return auto_class
        raise ValueError(
            f"{self.weights.name} is a {self.config.model_type} model, for which transformers has no class that "
            "generates text. Choose a language model, or a multimodal one."
        )

    def _require_language_model(self, model_class: type[PreTrainedModel]) -> None:
        """Refuse a model that cannot predict the next token from tokens alone, such as a captioner."""
        parameters = inspect.signature(model_class.forward).parameters.values()
        required = [
            one.name for one in parameters if one.default is one.empty and one.kind is one.POSITIONAL_OR_KEYWORD
        ]
        needed = [name for name in required if name not in ("self", "input_ids", "attention_mask")]
        if needed:
            reason = f"cannot run without {needed[0]}"
        elif not issubclass(model_class, transformers.GenerationMixin):
            reason = "does not write text a token at a time"
        elif hasattr(model_class, "update_grounding_state"):
            reason = "writes points that its tokens do not hold"
        else:
            return
        raise ValueError(
            f"{self.weights.name} is a {self.config.model_type} model, which {reason}. "
            "GRPO trains models that continue a text: choose one of those."
        )

    def folder(self) -> Path:
        """Return a local folder that holds every file of the checkpoint."""
        if Path(self.weights.name).is_dir():
            return Path(self.weights.name)
        access = self.weights.given_access
        subfolder = access.pop("subfolder", "")
        return Path(snapshot_download(self.weights.name, **access), subfolder)

    def weight_files(self) -> list[Path]:
        """Return the local paths of the safetensors shards."""
        names = {"model.safetensors"}
        index = self.weights.file("model.safetensors.index.json")
        if index is not None:
            names = set(json.loads(index.read_text())["weight_map"].values())
        paths = map(self.weights.file, sorted(names))
        return [path for path in paths if path is not None]

    def skeleton(self) -> PreTrainedModel:
        """Build the model on the meta device, without its weights."""
        with init_empty_weights():
            if self.is_speech:
                return self.model_class(copy.deepcopy(self.config))
            if issubclass(self.model_class, PreTrainedModel):  # and not an auto class
                return self.model_class._from_config(self.config)
            return self.model_class.from_config(self.config, trust_remote_code=self.trust_remote_code)

    def load_model(self, **options: object) -> PreTrainedModel:
        """Load the weights, without the adapter. `options` go to transformers' `from_pretrained`."""
        if "dtype" in options:
            options[dtype_keyword()] = options.pop("dtype")
        if self.is_speech:
            model, report = self._load(self.model_class, self.weights, output_loading_info=True, **options)
            missing = sorted(report["missing_keys"])
            if missing:
                raise ValueError(f"{self.weights.name} lacks {missing[0]} ({len(missing)} weights). Fetch it again.")
            model.fastmm_source = self
            model.freeze_all_but_the_policy()
            return model
        if self.is_omni:
            name = "_keys_to_ignore_on_load_unexpected"
            ignored = [_OMNI_SPEECH_WEIGHTS, *(getattr(self.model_class, name) or ())]
            with patching.temporarily(self.model_class, name, ignored):
                return self._load(self.model_class, self.weights, **{"config": self.config, **options})
        return self._load(self.model_class, self.weights, **options)

    def load_processor(self) -> Processor:
        """Load the processor. An adapter's own comes first, since it may hold another chat template or image size."""
        if self.is_speech:
            return self._load(transformers.Qwen2Tokenizer, self.weights)
        adapter = self.adapter
        if adapter is not None and adapter.file("tokenizer_config.json") is None:
            adapter = None
        if not self.multimodal:
            return self._load(transformers.AutoTokenizer, adapter or self.weights)
        if self.adapter and any(map(self.adapter.file, ("processor_config.json", "preprocessor_config.json"))):
            return self._load(transformers.AutoProcessor, self.adapter)
        processor = self._load(transformers.AutoProcessor, self.weights)
        if adapter is None:
            return processor
        return _with_tokenizer(processor, self._load(transformers.AutoTokenizer, adapter))

    def _load(self, loadable: type[Any], location: Location, **options: object) -> Any:
        """Call `from_pretrained` on a class of transformers: a model, a config or a processor."""
        with transient_progress_bars(), thinker_config_registered(self._config_json):
            return loadable.from_pretrained(
                location.name, trust_remote_code=self.trust_remote_code, **location.given_access, **options
            )


def _with_tokenizer(processor: Processor, tokenizer: Processor) -> Processor:
    """Put a tokenizer inside a checkpoint's processor, which has the media settings that a tokenizer lacks."""
    if not isinstance(processor, ProcessorMixin):
        return tokenizer
    if tokenizer.chat_template not in (None, processor.tokenizer.chat_template):  # the stored one may know no media
        processor.chat_template = tokenizer.chat_template
    processor.tokenizer = tokenizer
    return processor


def _locate_base(adapter: Location, config: PeftConfig, trained_on: BaseWeights) -> Location:
    """Return the location of the weights that an adapter was trained on: their absolute folder, or their commit."""
    name = config.base_model_name_or_path
    access = {**adapter.access, "revision": config.revision, "subfolder": trained_on.subfolder}
    if trained_on.folder is not None:
        for folder in (trained_on.folder, name):
            if Path(folder).is_dir():
                return Location(folder, access)
        raise ValueError(
            f"The adapter in {adapter.name} was trained on {trained_on.folder}, which is not there. "
            "Set base_model_name_or_path in its adapter_config.json to that model's folder or hub name."
        )

    trained_revision = config.revision or trained_on.revision
    asked_revision = adapter.access.get("revision")
    if asked_revision and Path(adapter.name).is_dir():  # a folder has no revisions, so this one is the base's
        if trained_revision not in (None, asked_revision):
            warn_once(
                f"The adapter in {adapter.name} was trained on revision {trained_revision} of {name}, and is loaded "
                f"on {asked_revision}, as you asked."
            )
        return Location(name, {**access, "revision": asked_revision})
    if config.revision or trained_on.revision is None:
        return Location(name, access)

    pinned = Location(name, {**access, "revision": trained_on.revision})
    with suppress(OSError):  # the repository's history was rewritten, or the commit is not in an offline cache
        if pinned.file("config.json") is not None:
            return pinned
    warn_once(
        f"The adapter in {adapter.name} was trained on revision {trained_on.revision} of {name}, which cannot be "
        "fetched. The latest one is loaded, and its weights may differ."
    )
    return Location(name, access)


def _fingerprint(shards: list[Path]) -> str:
    """Hash evenly spaced samples of the weights. Reading them all would double the time to load."""
    digest = hashlib.sha256()
    for path in shards:
        size = path.stat().st_size
        with path.open("rb") as file:
            for sample in range(_FINGERPRINT_SAMPLES):
                file.seek(sample * size // _FINGERPRINT_SAMPLES)
                digest.update(file.read(1024))
    return digest.hexdigest()
