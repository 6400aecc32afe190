"""`fastmm eval`: a model's rewards on a data file."""

import argparse
import json
from pathlib import Path
from typing import Any, get_args, get_type_hints

from fastmm.cli import rewards
from fastmm.cli.inputs import checked_rows, model_in
from fastmm.cli.flags import Loading

SUMMARY = "Score a model or a run on a data file."

_LOADING = {name: get_args(hint)[0] for name, hint in get_type_hints(Loading).items() if name != "full_finetuning"}
_GENERATING = {
    **dict.fromkeys(("n", "max_new_tokens", "top_k", "seed", "video_max_frames", "video_max_pixels"), int),
    **dict.fromkeys(("temperature", "top_p", "video_fps"), float),
    **dict.fromkeys(("use_audio_in_video", "use_vision"), bool),
    "max_prompt_length": int,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="NAME", help="a run's folder, an adapter or a model")
    parser.add_argument("--data", required=True, metavar="FILE", help="a JSONL, JSON, Parquet or CSV file")
    parser.add_argument("--reward", required=True, nargs="+", action="extend", metavar="NAME", help=rewards.HELP)
    parser.add_argument("--output", metavar="FILE", help="write each row's replies to a .html or .jsonl file")
    settings = parser.add_argument_group("settings, as in from_pretrained and fastmm.generate. By default, as trained")
    settings.add_argument("--chat_template_kwargs", "--chat-template-kwargs", type=_json_object, metavar="JSON")
    settings.add_argument("--stop", nargs="+", metavar="TEXT")
    for name, kind in {**_LOADING, **_GENERATING}.items():
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        if kind is bool:
            settings.add_argument(*spellings, nargs="?", const=True, type=_truth, metavar="true|false")
        else:
            settings.add_argument(*spellings, type=kind, metavar=kind.__name__.upper())


def run(model: str, data: str, reward: list[str], output: str | None = None, **settings: Any) -> int:
    from fastmm import FastModel
    from fastmm.api.evaluation import checked_output, evaluate
    from fastmm.api.generation import check_sampling
    from fastmm.models.loading.precision import stored_precision
    from fastmm.models.loading.source import Location
    from fastmm.prompts.settings import stored_inputs

    loading = {name: settings.pop(name) for name in _LOADING if name in settings}
    check_sampling(**settings)
    if output is not None and checked_output(output).resolve() == Path(data).expanduser().resolve():
        raise ValueError(f"--output {output} is the data file, which would be lost. Choose another name.")
    reward_funcs = list(map(rewards.reward_named, reward))
    name = model_in(model)
    trained = stored_inputs(Location(name, {"revision": loading.get("revision")}))
    if trained.max_completion_length:
        settings.setdefault("max_new_tokens", trained.max_completion_length)
    rows = checked_rows(data, reward_funcs, raw_prompts=trained.raw_prompts)
    policy, processor = FastModel.from_pretrained(name, **stored_precision(name, loading))
    result = evaluate(policy, processor, rows, reward_funcs, **settings)
    print(result)
    if output is not None:
        result.save(output)
    return 0


def _json_object(text: str) -> dict[str, Any]:
    return {**json.loads(text)}


def _truth(word: str) -> bool:
    from transformers.hf_argparser import string_to_bool

    return string_to_bool(word)
