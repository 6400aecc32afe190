"""Unsloth's names, which its scripts import. They are in no `__all__`.

Some are aliases. The others are stubs, whose call gives a notice, or an error that names the alternative.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from fastmm.unsloth_compat.vllm_params import SamplingArguments
from fastmm.utils.logging import warn_once

if TYPE_CHECKING:  # importing it is slow
    from transformers import Trainer

ALIASES = {
    "FastTextModel": "FastModel",
    "FastGraniteModel": "FastLanguageModel",
    "FastLlamaModel": "FastLanguageModel",
    "FastMistralModel": "FastLanguageModel",
    "FastQwen2Model": "FastLanguageModel",
    "FastQwen3Model": "FastLanguageModel",
    "FastQwen3MoeModel": "FastLanguageModel",
    "is_bf16_supported": "is_bfloat16_supported",
}
GGUF_ALIASES = {"not_quantized": "f16", "fast_quantized": "q8_0", "quantized": "q4_k_m"}  # of quantization_method

_NOT_NEEDED = {
    "PatchFastRL": "importing fastmm patches GRPOTrainer",
    "PatchDPOTrainer": "importing fastmm has patched DPOTrainer",
    "PatchKTOTrainer": "importing fastmm has patched KTOTrainer",
}

_GGUF = "Use model.save_pretrained_gguf or model.push_to_hub_gguf."
EXPORT_METHODS = {  # of a model
    "save_pretrained_ggml": _GGUF,
    "push_to_hub_ggml": _GGUF,
    "save_pretrained_torchao": "Call save_pretrained_merged, and load that folder with transformers' TorchAoConfig.",
    "save_pretrained_openvino": "Call save_pretrained_merged, and run `optimum-cli export openvino` on that folder.",
    "push_to_hub_openvino": "Call save_pretrained_merged, and run `optimum-cli export openvino` on that folder.",
}

# Each key lists names that share one alternative.
_ALTERNATIVES = {
    **EXPORT_METHODS,
    "save_to_gguf print_quantization_methods fix_sentencepiece_gguf": _GGUF,
    "unsloth_save_model patch_saving_functions": "Use model.save_pretrained_merged.",
    "patch_peft_model post_patch_model": "Use get_peft_model, or give from_pretrained the adapter's folder.",
    "FastSentenceTransformer": "Use the sentence-transformers package.",
    "FastDecisionModel DecisionTrainer FastDiffusionModel": "Use transformers and PEFT directly.",
    "get_mtp_head UnslothMTPTrainer MTPTrainingArguments UnslothDSparkTrainer DSparkTrainingArguments": (
        "It trains no draft models. For speculative decoding, see model.generate(assistant_model=)."
    ),
    "QGaloreConfig": "Use optim='galore_adamw_8bit', with optim_target_modules.",
    "to_sharegpt": "Write each row's `messages` with dataset.map. fastmm.load_data converts Alpaca's layout.",
    "apply_chat_template construct_chat_template": (
        "Give Jinja text to get_chat_template, and call tokenizer.apply_chat_template in dataset.map."
    ),
    "create_stopping_criteria": "Use model.generate(stop_strings=[...], tokenizer=tokenizer).",
    "check_dataset_for_missing_videos": "Use fastmm.check, which reads every row as training would.",
    "load_correct_tokenizer check_tokenizer get_tokenizer_info fix_sentencepiece_tokenizer": (
        "Use the tokenizer that from_pretrained returns, or transformers' AutoTokenizer."
    ),
    "create_locked_down_function execute_with_time_limit check_python_modules Benchmarker": (
        "Run generated code in an isolated process, with a time limit as in subprocess.run(timeout=)."
    ),
    "launch_openenv is_port_open": "Start the environment's server yourself, and connect with OpenEnv's client.",
    "is_vLLM_available": "Use importlib.util.find_spec('vllm'). fastmm itself samples without vLLM.",
    "SyntheticDataKit": "Use the synthetic-data-kit package.",
    "RawTextDataLoader TextPreprocessor load_ebook_dataset": "Use datasets.load_dataset('text', data_files=...).",
}
_ALTERNATIVE_OF = {name: text for names, text in _ALTERNATIVES.items() for name in names.split()}


def look_up(module: str, name: str) -> object:
    """Return the stub for `name`, or raise `AttributeError`. Each public module's `__getattr__` ends here."""
    if name in _NOT_NEEDED:
        return lambda *args, **kwargs: warn_once(f"{name} has no effect: {_NOT_NEEDED[name]}.")
    if name == "unsloth_train":
        return _train
    if name == "vLLMSamplingParams":  # only its fields are read, so vLLM need not be installed
        return SamplingArguments
    if name in _ALTERNATIVE_OF:
        return Unavailable(name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _train(trainer: "Trainer", *args: object, **kwargs: object) -> object:
    return trainer.train(*args, **kwargs)


@dataclass(frozen=True)
class Unavailable:
    """The stub for a name in the table of alternatives. It raises when it, or any method of it, is called."""

    _name: str

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        message = f"fastmm has no {self._name}. {_ALTERNATIVE_OF[self._name]}"
        warn_once(message)  # reward functions often catch every exception, and would silently score 0
        raise NotImplementedError(message)

    def __getattr__(self, name: str) -> "Unavailable":
        if name.startswith("_"):
            raise AttributeError(name)
        return self
