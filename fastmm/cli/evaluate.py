"""`fastmm eval`: a model's rewards on a data file."""

import argparse
from pathlib import Path
from typing import Any

from fastmm.cli.flags import DATA_HELP, REWARD_HELP, Loading, Prompting, add_flag, names_of
from fastmm.cli.inputs import checked_rows, resolve_model, reward_named

SUMMARY = "Score a model or a run on a data file."

_LOADING = [name for name in names_of(Loading) if name != "full_finetuning"]
_SAMPLING = {"n": int, "max_new_tokens": int, "temperature": float, "top_p": float, "top_k": int, "seed": int}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="NAME", help="a run's folder, an adapter or a model")
    parser.add_argument("--data", required=True, metavar="FILE", help=DATA_HELP)
    parser.add_argument("--reward", required=True, nargs="+", action="extend", metavar="NAME", help=REWARD_HELP)
    parser.add_argument("--output", metavar="FILE", help="write each row's replies to a .html or .jsonl file")
    settings = parser.add_argument_group("settings, as in from_pretrained and fastmm.generate. By default, as trained")
    for name in (*_LOADING, *names_of(Prompting), *_SAMPLING):
        add_flag(settings, name, _SAMPLING.get(name))
    settings.add_argument("--stop", nargs="+", metavar="TEXT")


def run(model: str, data: str, reward: list[str], output: str | None = None, **settings: Any) -> int:
    from fastmm import FastModel
    from fastmm.api.evaluation import checked_output, evaluate
    from fastmm.models.loading.precision import stored_precision
    from fastmm.models.loading.source import Location
    from fastmm.prompts.settings import stored_inputs
    from fastmm.training.types import GenerationSettings

    loading = {name: settings.pop(name) for name in _LOADING if name in settings}
    GenerationSettings.taken_from(dict(settings))  # which checks them
    if output is not None and checked_output(output).resolve() == Path(data).expanduser().resolve():
        raise ValueError(f"--output {output} is the data file, which would be lost. Choose another name.")
    reward_funcs = list(map(reward_named, reward))
    name = resolve_model(model)
    trained = stored_inputs(Location(name, {"revision": loading.get("revision")}))
    if trained.max_completion_length:
        settings.setdefault("max_new_tokens", trained.max_completion_length)
    rows = checked_rows(data, reward_funcs, raw_prompts=trained.raw_prompts)
    loaded, processor = FastModel.from_pretrained(name, **stored_precision(name, loading))
    result = evaluate(loaded, processor, rows, reward_funcs, **settings)
    print(result)
    if output is not None:
        result.save(output)
    return 0
