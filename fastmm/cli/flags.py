"""The loader's arguments as flags. One that is None is left to the loader's own default."""

import dataclasses


@dataclasses.dataclass
class Loading:
    """Of `from_pretrained`."""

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
    """Of `get_peft_model`. The encoder is frozen unless it is asked for, which is several times as fast."""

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


def without_fields_of(other: type, flags: type) -> type:
    """A flag can belong to one class only, and some releases of TRL have some of these in `GRPOConfig`."""
    taken = {field.name for field in dataclasses.fields(other)}
    own = [(field.name, field.type, field.default) for field in dataclasses.fields(flags) if field.name not in taken]
    return dataclasses.make_dataclass(flags.__name__, own)
