"""`fastmm check`: read a data file as training would."""

import argparse
from typing import Any

from fastmm.cli import rewards

SUMMARY = "Read every row as training would, without loading weights."

_COUNTS = (
    "--max-seq-length",
    "--max-completion-length",
    "--max-prompt-length",
    "--max-pixels",
    "--min-pixels",
    "--num-generations",
    "--video-max-frames",
    "--video-max-pixels",
)
_SWITCHES = ("--use-audio-in-video", "--load-in-4bit", "--trust-remote-code")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="a JSONL, JSON, Parquet or CSV file")
    parser.add_argument("--model", required=True, metavar="NAME", help="a hub name or a folder")
    parser.add_argument("--reward", metavar="NAME", help=f"load the weights and try this reward: {rewards.HELP}")
    parser.add_argument("--preview", metavar="FILE.png", help="draw the first rows as the model gets them")
    settings = parser.add_argument_group("settings, as in from_pretrained and GRPOConfig")
    for flag in _COUNTS:
        settings.add_argument(flag, type=int, metavar="N")
    settings.add_argument("--video-fps", type=float, metavar="RATE")
    for flag in _SWITCHES:
        settings.add_argument(flag, action=argparse.BooleanOptionalAction)


def run(**options: Any) -> int:
    from fastmm.preflight.check import check

    if "reward" in options:
        options["reward"] = rewards.reward_named(options["reward"])
    report = check(**options)
    print(report)
    return 0 if report.ok else 1
