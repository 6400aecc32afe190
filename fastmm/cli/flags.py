"""The flags that several commands share, each declared once as a dataclass field. None leaves the API's default.

`fastmm train` hands the dataclasses to TRL's parser. The other commands call `add_flag`, which does not import TRL.
"""

import argparse
import dataclasses
import json
from typing import Any, get_args, get_type_hints

DATA_HELP = "a JSONL, JSON, Parquet or CSV file"
REWARD_HELP = "a factory of fastmm.rewards, such as exact_match or 'number(tolerance=0.05)', or FILE.py:FUNCTION"


@dataclasses.dataclass
class Loading:
    """Arguments of `from_pretrained`."""

    max_seq_length: int | None = None
    dtype: str | None = None
    load_in_4bit: bool | None = None
    load_in_8bit: bool | None = None
    load_in_16bit: bool | None = None
    full_finetuning: bool | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None
    attn_implementation: str | None = None
    device_map: str | None = None
    revision: str | None = None
    trust_remote_code: bool | None = None


@dataclasses.dataclass
class Lora:
    """Arguments of `get_peft_model`. Here the encoder is frozen by default, which trains several times as fast."""

    r: int | None = None
    lora_alpha: float | None = None
    lora_dropout: float | None = None
    bias: str | None = None
    target_modules: list[str] | None = None
    modules_to_save: list[str] | None = None
    finetune_vision_layers: bool = False
    finetune_language_layers: bool | None = None
    finetune_audio_layers: bool | None = None
    finetune_attention_modules: bool | None = None
    finetune_mlp_modules: bool | None = None
    finetune_last_n_layers: int | None = None
    use_rslora: bool | None = None
    use_dora: bool | None = None
    random_state: int | None = None


@dataclasses.dataclass
class Prompting:
    """The settings that shape a prompt. `fastmm train` has them as fields of `GRPOConfig`."""

    max_prompt_length: int | None = None
    video_fps: float | None = None
    video_max_frames: int | None = None
    video_max_pixels: int | None = None
    use_audio_in_video: bool | None = None
    use_vision: bool | None = None
    chat_template_kwargs: dict | None = None


def names_of(*classes: type) -> list[str]:
    return [field.name for flags in classes for field in dataclasses.fields(flags)]


def add_flag(parser: argparse._ActionsContainer, name: str, kind: object = None, **options: Any) -> None:
    """Add a flag, spelled with underscores and with hyphens. Only one that is not declared above needs its `kind`.

    A boolean takes an optional value, which would swallow a positional argument. A command that has one therefore
    gives its booleans an `action`.
    """
    if "action" not in options:
        options |= _PARSING[kind or KINDS[name]]
    parser.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), **options)


def _boolean(word: str) -> bool:
    from transformers.hf_argparser import string_to_bool

    return string_to_bool(word)


def _json_object(text: str) -> dict[str, Any]:
    return {**json.loads(text)}


_HINTS = get_type_hints(Loading) | get_type_hints(Lora) | get_type_hints(Prompting)
KINDS = {name: (get_args(hint) or [hint])[0] for name, hint in _HINTS.items()}  # each flag's type, without None
_PARSING: dict[object, dict[str, Any]] = {
    **{kind: {"type": kind, "metavar": kind.__name__.upper()} for kind in (int, float, str)},
    bool: {"type": _boolean, "metavar": "true|false", "nargs": "?", "const": True},
    dict: {"type": _json_object, "metavar": "JSON"},
}
