"""Reading the flags and the YAML file of `fastmm train` and `check`, with TRL's parser for the method's config."""

import argparse
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from trl import TrlParser

from fastmm.cli.flags import FLAGS, PROMPTING, SAMPLING, TRAINING, Given
from fastmm.cli.parsing import Command, Parser, boolean
from fastmm.cli.runs.methods import Method, method_named
from fastmm.data.files import read_text

_UNSET = object()
# These are used even where the config lacks them: to score the held-out rows, and to build prompts.
_OF_EVERY_METHOD = {"max_completion_length", *PROMPTING} - {"max_prompt_length"}


def parse(command: Command, words: Sequence[str]) -> Given:
    """Return the flags that were given. One on the command line overrides the file's."""
    method, in_file, words = _method_and_file(words)
    parser = _TrainerParser(command, method)
    given, unknown = parser.given(parser.with_switches_closed(words), in_file)
    return {**parser.checked(command, given, unknown, f" of --method {method.name}"), "method": method.name}


def trainer_help(command: Command, words: Sequence[str]) -> str:
    """The help of the flags that TRL declares for the method that the words name."""
    method = _method_and_file(words)[0]
    settings = _TrainerParser(command, method).format_help().partition("\n\n")[2].partition("\n")[2]
    return f"The fields of {method.config_class.__name__}, for --method {method.name}:\n{settings}"


def _method_and_file(words: Sequence[str]) -> tuple[Method, dict[str, Any], list[str]]:
    """The method, which decides what the other flags are, the YAML file's settings, and the other words."""
    parser = Parser(prog="fastmm train", add_help=False, allow_abbrev=False)
    parser.add_argument("--method")
    parser.add_argument("--config", action="append", default=[])
    found, others = parser.parse_known_args(words)
    if len(found.config) > 1:
        raise ValueError("--config is given twice. It takes one YAML file.")
    settings = _settings_in(Path(found.config[0]).expanduser()) if found.config else {}
    return method_named(found.method or settings.get("method")), settings, others


def _settings_in(file: Path) -> dict[str, Any]:
    """A YAML file's settings, by the name of their flag. As in TRL, its `env` goes into the environment."""
    try:
        settings = yaml.safe_load(read_text(file))
    except yaml.YAMLError as error:
        raise ValueError(f"The --config file {file} is not YAML: {error}") from None
    if not isinstance(settings, dict) or not isinstance(settings.get("env", {}), dict):
        raise ValueError(f"{file} must contain a YAML mapping, with lines such as `learning_rate: 1e-4`.")
    os.environ.update({str(name): str(value) for name, value in settings.pop("env", {}).items()})
    aliases = {flag.alias: name for name, flag in FLAGS.items()}
    names = (str(key).replace("-", "_") for key in settings)
    return {aliases.get(name, name): value for name, value in zip(names, settings.values(), strict=True)}


def _switch_or_text(word: str) -> bool | str:
    try:
        return boolean(word)
    except argparse.ArgumentTypeError:
        return word


class _TrainerParser(Parser, TrlParser):
    """TRL's parser, returning only the flags that were given. Its dataclasses would not tell those from defaults."""

    def __init__(self, command: Command, method: Method) -> None:
        fields = method.config_class.__dataclass_fields__
        foreign = {*PROMPTING, *SAMPLING, *TRAINING} - {*fields, *_OF_EVERY_METHOD}
        self._own = [name for name in command.flags if name not in foreign]
        self._has_fields = False
        name = f"fastmm {command.name}"
        TrlParser.__init__(self, [method.config_class], prog=name, usage=name, add_help=False, allow_abbrev=False)
        self._has_fields = True
        self.add_own(command, self._own)
        self.set_defaults(**{name: value for name, value in method.defaults.items() if name not in self._own})

    def add_argument(self, *names: str, **options: Any) -> Any:
        name = options.get("dest") or names[0].removeprefix("--")
        if name in self._own and not self._has_fields:  # fastmm's declaration stands in place of TRL's
            return None
        if options.get("type") is dict:  # `dict(text)` always fails
            options["type"] = json.loads
        if name == "fsdp":  # a switch, which also takes the words of transformers' older releases
            options |= {"nargs": "?", "const": True, "type": _switch_or_text}
        if name == "resume_from_checkpoint":
            options |= {"nargs": "?", "const": "true", "help": "A checkpoint, or else the latest in --output_dir."}
        return super().add_argument(*names, **options)

    def given(self, words: list[str], in_file: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The values that the words or else the file give, and whatever in either is unknown."""
        unknown_in_file = self.set_defaults_with_config(**in_file)
        values, unknown = self.parse_known_args(words)
        on_line = vars(self.parse_known_args(words, argparse.Namespace(**dict.fromkeys(vars(values), _UNSET)))[0])
        given = {name: getattr(values, name) for name in in_file if hasattr(values, name)}
        given |= {name: value for name, value in on_line.items() if value is not _UNSET}
        return given, [*unknown_in_file, *unknown]
