"""`fastmm check`: read a data file as training would."""

import argparse
from typing import Any

from fastmm.cli.flags import DATA_HELP, REWARD_HELP, add_flag
from fastmm.cli.inputs import reward_named

SUMMARY = "Read every row as training would, without loading weights."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    parser.add_argument("--model", required=True, metavar="NAME", help="a hub name or a folder")
    parser.add_argument("--reward", metavar="NAME", help=f"load the weights and try this reward: {REWARD_HELP}")
    parser.add_argument("--preview", metavar="FILE.png", help="draw the first rows as the model gets them")
    settings = parser.add_argument_group("settings, as in from_pretrained and GRPOConfig")
    for name in ("max_completion_length", "num_generations"):
        add_flag(settings, name, int)
    for name in ("max_seq_length", "max_prompt_length", "max_pixels", "min_pixels"):
        add_flag(settings, name)
    for name in ("video_fps", "video_max_frames", "video_max_pixels"):
        add_flag(settings, name)
    for name in ("use_audio_in_video", "load_in_4bit", "trust_remote_code"):
        add_flag(settings, name, action=argparse.BooleanOptionalAction)


def run(**options: Any) -> int:
    from fastmm.preflight.check import check

    if "reward" in options:
        options["reward"] = reward_named(options["reward"])
    findings = check(**options)
    print(findings)
    return 0 if findings.ok else 1
