"""The entry point of `fastmm` and `python -m fastmm`."""

import argparse
import io
import os
import sys
import threading
from collections.abc import Sequence
from typing import Any

from fastmm.cli import check, doctor, evaluate, export, report, scorer, train
from fastmm.utils.errors import is_from_users_code
from fastmm.utils.patching import PatchError

# Each module has a SUMMARY, `add_arguments(parser)`, and `run`, which takes those arguments by name.
COMMANDS = {
    "train": train,
    "eval": evaluate,
    "report": report,
    "export": export,
    "check": check,
    "scorer": scorer,
    "doctor": doctor,
}
_EXIT_SECONDS = 5.0


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0 if all is well, 1 if it found a fault, 2 if it could not run, 130 at Ctrl-C."""
    owns_process = arguments is None
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    parser = argparse.ArgumentParser(prog="fastmm")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        # A flag that is not given is left out, so that the function which the command calls applies its own default.
        subparser = subparsers.add_parser(
            name, help=command.SUMMARY, description=command.SUMMARY, argument_default=argparse.SUPPRESS
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    if arguments[:1] == ["train"]:  # TRL's parser reads its flags, since that knows each field of GRPOConfig
        options: dict[str, Any] = {"run": train.run, "arguments": arguments[1:]}
    else:
        options = vars(parser.parse_args(arguments))
    run = options.pop("run")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a report quotes rows, which a terminal may not encode
    try:
        return run(**options)
    except (OSError, ValueError, PatchError) as error:
        if is_from_users_code(error):  # the user needs the traceback to find it
            raise
        parser.exit(2, f"fastmm: {error}\n")
    except (KeyboardInterrupt, SystemExit) as stop:
        status = getattr(stop, "code", 130)
        if owns_process:
            timer = threading.Timer(_EXIT_SECONDS, _abandon_threads, [status])
            timer.daemon = True
            timer.start()
        sys.exit(status)


def _abandon_threads(status: object) -> None:
    """Force the exit if a non-daemon thread, such as that of a hanging reward, keeps the interpreter alive."""
    if any(not thread.daemon for thread in threading.enumerate() if thread is not threading.main_thread()):
        os._exit(status if isinstance(status, int) else 1)


if __name__ == "__main__":
    sys.exit(main())
