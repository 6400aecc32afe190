"""`fastmm check`: read a data file as training would."""

import argparse
import importlib
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any

SUMMARY = "Read every row as training would, without loading weights."

_COUNTS = (
    "--max-seq-length",
    "--max-completion-length",
    "--max-prompt-length",
    "--num-generations",
    "--video-max-frames",
    "--video-max-pixels",
)
_SWITCHES = ("--use-audio-in-video", "--load-in-4bit", "--trust-remote-code")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="a JSONL, JSON, Parquet or CSV file")
    parser.add_argument("--model", required=True, metavar="NAME", help="a hub name or a folder")
    parser.add_argument(
        "--reward", type=_import_function, metavar="MODULE:FUNCTION", help="load the weights and try this reward"
    )
    parser.add_argument("--preview", metavar="FILE.png", help="draw the first rows as the model gets them")
    settings = parser.add_argument_group("settings, as in from_pretrained and GRPOConfig")
    for flag in _COUNTS:
        settings.add_argument(flag, type=int, metavar="N")
    settings.add_argument("--video-fps", type=float, metavar="RATE")
    for flag in _SWITCHES:
        settings.add_argument(flag, action=argparse.BooleanOptionalAction)


def run(**options: Any) -> int:
    from fastmm.health.preflight import check

    report = check(**options)
    print(report)
    return 0 if report.ok else 1


def _import_function(name: str) -> Callable[..., object]:
    """The function that MODULE:FUNCTION names. MODULE may be in the working directory, or be the path of a file."""
    module, _, function = name.rpartition(":")
    if not module:
        raise argparse.ArgumentTypeError(f"write {name!r} as MODULE:FUNCTION, such as rewards:accuracy")
    sys.path.insert(0, os.getcwd())
    try:
        names = runpy.run_path(module) if module.endswith(".py") else vars(importlib.import_module(module))
    except (ImportError, OSError) as error:
        raise argparse.ArgumentTypeError(f"{module} cannot be imported from {os.getcwd()}: {error}") from None
    if not callable(names.get(function)):
        raise argparse.ArgumentTypeError(f"{module} has no function {function!r}")
    return names[function]
