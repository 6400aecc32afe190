"""The `fastmm` command."""

import argparse
import importlib
import io
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any


def main(arguments: Sequence[str] | None = None) -> int:
    """Exits with 0 if all is well, 1 if a fault was found, and 2 if the command could not run."""
    parser = argparse.ArgumentParser(prog="fastmm")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_check(commands)
    _add_scorer(commands)
    commands.add_parser("doctor", help="Print versions, patches and kernel checks, for a bug report.").set_defaults(
        run=_doctor
    )
    options = vars(parser.parse_args(arguments))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a report quotes rows, which a terminal may not encode
    try:
        return options.pop("run")(**options)
    except (OSError, ValueError) as error:
        parser.exit(2, f"fastmm: {error}\n")


def _add_check(commands: Any) -> None:
    summary = "Read every row as training would, without loading weights."
    check = commands.add_parser("check", help=summary, description=summary, argument_default=argparse.SUPPRESS)
    check.set_defaults(run=_check)
    check.add_argument("data", metavar="DATA", help="a JSONL, JSON, Parquet or CSV file")
    check.add_argument("--model", required=True, metavar="NAME", help="a hub name or a folder")
    check.add_argument(
        "--reward", type=_function, metavar="MODULE:FUNCTION", help="load the weights and try this reward"
    )
    check.add_argument("--preview", metavar="FILE.png", help="draw the first rows as the model gets them")
    same = check.add_argument_group("settings, as in from_pretrained and GRPOConfig")
    for name in (
        "max-seq-length",
        "max-completion-length",
        "max-prompt-length",
        "num-generations",
        "video-max-frames",
        "video-max-pixels",
    ):
        same.add_argument(f"--{name}", type=int, metavar="N")
    same.add_argument("--video-fps", type=float, metavar="RATE")
    for name in ("use-audio-in-video", "load-in-4bit", "trust-remote-code"):
        same.add_argument(f"--{name}", action=argparse.BooleanOptionalAction)


def _add_scorer(commands: Any) -> None:
    summary = "Serve Whisper's intelligibility reward to fastmm.speech.HttpScorer."
    scorer = commands.add_parser("scorer", help=summary, description=summary, argument_default=argparse.SUPPRESS)
    scorer.set_defaults(run=_scorer)
    scorer.add_argument("--model", metavar="NAME", help="a Whisper checkpoint")
    scorer.add_argument("--language", help="for requests that name none")
    scorer.add_argument("--device", help="such as cpu or cuda:1")
    scorer.add_argument("--host", default="127.0.0.1")
    scorer.add_argument("--port", type=int, default=8000, help="0 takes any free one")


def _scorer(host: str, port: int, **options: Any) -> int:
    from fastmm.speech import Intelligibility
    from fastmm.speech.server import make_server

    with make_server(Intelligibility(**options), host, port) as server, suppress(KeyboardInterrupt):
        print(f"Scoring at http://{host}:{server.server_port}/score", flush=True)
        server.serve_forever()
    return 0


def _check(**options: Any) -> int:
    from fastmm.health.preflight import check

    report = check(**options)
    print(report)
    return 0 if report.ok else 1


def _doctor() -> int:
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import
    from fastmm.cli.doctor import examine

    report, healthy = examine()
    print(report)
    return 0 if healthy else 1


def _function(name: str) -> Callable[..., Any]:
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


if __name__ == "__main__":
    sys.exit(main())
