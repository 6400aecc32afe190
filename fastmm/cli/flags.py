"""Every flag that fastmm itself has, declared once for all commands. It imports nothing heavy, so help is quick.

A flag has no default here: one that is not given is left out, and the function that it is for applies its own.
"""

import json
from argparse import ArgumentTypeError
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

Given = Mapping[str, Any]  # the values that were given, by the name of their flag


@dataclass(frozen=True)
class Flag:
    """How one flag is read and described."""

    kind: Callable[[str], object]  # reads one word. `bool` stands for a switch, which may be followed by true or false
    help: str = ""
    metavar: str | None = None
    many: bool = False  # it takes one or more words, and may be repeated
    choices: tuple[str, ...] | None = None
    alias: str | None = None


def among(names: Collection[str], given: Given) -> dict[str, Any]:
    """The given values of these flags. A null in a YAML file counts as not given."""
    return {name: given[name] for name in names if given.get(name) is not None}


def json_object(text: str) -> dict[str, Any]:
    return {**json.loads(text)}


def count_or_share(text: str) -> int | float:
    return int(text) if text.isdecimal() else float(text)


def column_pair(text: str) -> tuple[str, str]:
    name, _, column = text.partition("=")
    if not name or not column:
        raise ArgumentTypeError(f"{text!r} is not NAME=COLUMN. Write it as in answer=label.")
    return name, column


# The arguments of `load_data`, besides its source.
SELECTION = {
    "subset": Flag(str, "of a hub data set", "NAME"),
    "split": Flag(str, "such as test, or train[:10%]", "NAME"),
    "limit": Flag(int, "use a seeded sample of N rows", "N"),
    "held_out": Flag(count_or_share, "the N rows, or the share, that are kept from training", "N"),
    "columns": Flag(column_pair, "which column is which, as in answer=label", "NAME=COLUMN", many=True),
    "media_dir": Flag(str, "where relative paths start", "FOLDER"),
    "system": Flag(str, "a system turn", "TEXT"),
    "template": Flag(str, "the user's text, as in '{question} Be brief.'", "TEXT"),
}

# The arguments of `from_pretrained`.
LOADING = {
    "max_seq_length": Flag(int, "the tokens of a prompt and its reply"),
    "dtype": Flag(str, "such as bfloat16"),
    "load_in_4bit": Flag(bool, "quantise the weights, which training does by default"),
    "load_in_8bit": Flag(bool, "quantise the weights to 8 bits"),
    "load_in_16bit": Flag(bool, "do not quantise the weights"),
    "full_finetuning": Flag(bool, "train every weight, with no LoRA"),
    "min_pixels": Flag(int, "smaller images are scaled up to this area"),
    "max_pixels": Flag(int, "larger images are scaled down to this area"),
    "attn_implementation": Flag(str, "such as sdpa"),
    "device_map": Flag(str, "such as cpu or auto"),
    "revision": Flag(str, "of the model, on the hub"),
    "trust_remote_code": Flag(bool, "run the model's own code"),
}
LOADING_TO_RUN = [name for name in LOADING if name != "full_finetuning"]

# The arguments of `get_peft_model`.
LORA = {
    "r": Flag(int, "LoRA's rank"),
    "lora_alpha": Flag(float),
    "lora_dropout": Flag(float),
    "bias": Flag(str),
    "target_modules": Flag(str, many=True),
    "modules_to_save": Flag(str, many=True),
    "finetune_vision_layers": Flag(bool, "also train the encoder, which is several times as slow"),
    "finetune_language_layers": Flag(bool),
    "finetune_audio_layers": Flag(bool),
    "finetune_attention_modules": Flag(bool),
    "finetune_mlp_modules": Flag(bool),
    "finetune_last_n_layers": Flag(int),
    "use_rslora": Flag(bool),
    "use_dora": Flag(bool),
    "random_state": Flag(int),
}

# The `inputs` of `Policy`, which are also fields of the trainers' configs.
PROMPTING = {
    "max_prompt_length": Flag(int, "video shrinks to fit it, and text alone is cut"),
    "video_fps": Flag(float, "frames sampled for each second of video"),
    "video_max_frames": Flag(int, "a longer video is sampled more sparsely"),
    "video_max_pixels": Flag(int, "larger frames are scaled down to this area"),
    "use_audio_in_video": Flag(bool, "an Omni model hears each video's sound track"),
    "use_vision": Flag(bool, "false gives the model the text alone"),
    "chat_template_kwargs": Flag(json_object, "such as '{\"enable_thinking\": false}'", "JSON"),
}

# The arguments of `generate`. The first has both TRL's name and transformers'.
SAMPLING = {
    "max_completion_length": Flag(int, "the most tokens in a reply", alias="max_new_tokens"),
    "n": Flag(int, "replies for each row"),
    "temperature": Flag(float, "0 takes the likeliest tokens"),
    "top_p": Flag(float),
    "top_k": Flag(int),
    "min_p": Flag(float),
    "repetition_penalty": Flag(float),
    "stop": Flag(str, "strings that end a reply", "TEXT", many=True),
    "seed": Flag(int),
}

# Some fields of the trainers' configs. TRL's parser reads the rest.
TRAINING = {
    "output_dir": Flag(str, "the run's folder", "FOLDER"),
    "learning_rate": Flag(float, "the default suits the method and the model's size", "RATE"),
    "num_train_epochs": Flag(float, "passes over the rows (1)", "N"),
    "max_steps": Flag(int, "in place of a number of passes"),
    "num_generations": Flag(int, "replies in each group of grpo and rloo (8)"),
    "teacher_hint": Flag(str, "for distill: text that only the teacher sees", "TEXT"),
    "on_bad_row": Flag(str, "skip passes over rows that cannot be read", choices=("raise", "skip")),
}

FLAGS = {
    "model": Flag(str, "a hub name, a folder, an adapter or a run", "NAME"),
    "data": Flag(str, "files, patterns, folders or hub names", "SOURCE", many=True),
    "reward": Flag(str, "such as anls, 'number(0.05)', FILE.py:FUNCTION or a model", "NAME", many=True),
    "method": Flag(str, "grpo (default), sft, dpo, kto, rloo or distill", "NAME"),
    "teacher": Flag(str, "for distill: the model to learn from", "NAME"),
    "eval_data": Flag(str, "held-out rows, scored before and after", "SOURCE", many=True),
    "eval_split": Flag(str, "the split of --eval_data, or else of --data, to hold out", "NAME"),
    "processes": Flag(int, "by default, one for each visible GPU"),
    "config": Flag(str, "a YAML file of any of these settings", "FILE"),
    "output": Flag(str, "the file to write", "FILE"),
    "preview": Flag(str, "draw the first rows as the model gets them", "FILE.png"),
    "gpu_memory": Flag(float, "the card to plan for; by default this one, or a T4", "GB"),
    "format": Flag(str, "merged by default", choices=("merged", "gguf")),
    "quantization": Flag(str, "of GGUF: q8_0 (default), f16, q4_k_m, ...", "METHOD", many=True),
    "language": Flag(str, "for requests that name none", "NAME"),
    "device": Flag(str, "such as cpu or cuda:1", "NAME"),
    "host": Flag(str, "127.0.0.1 by default", "ADDRESS"),
    "port": Flag(int, "8000 by default; 0 takes any free one"),
    **SELECTION,
    **LOADING,
    **LORA,
    **PROMPTING,
    **SAMPLING,
    **TRAINING,
}
