"""`fastmm eval`: a model's rewards on some rows."""

from functools import partial
from typing import Any

from fastmm.cli.flags import LOADING_TO_RUN, PROMPTING, SAMPLING, SELECTION, Given
from fastmm.cli.inputs import keeping_replies, require_apart, rewards_named
from fastmm.cli.parsing import Command

COMMAND = Command(
    "eval",
    "Score a model or a run. Prompts and settings are as in its training.",
    "--model NAME --data SOURCE --reward NAME [--output FILE]",
    common=["model", "data", "reward", "output", *SELECTION, "max_completion_length", "n", "temperature", "max_pixels"],
    others=[*SAMPLING, "on_bad_row", "processes", *LOADING_TO_RUN, *PROMPTING],
    required=["model", "data", "reward"],
)


def run(**flags: Any) -> int:
    from fastmm.cli.processes import count_for, run_in

    run_in(count_for(flags), _evaluate, flags)
    return 0


def _evaluate(flags: Given) -> None:
    """What each process does."""
    from fastmm.api.evaluation import EvaluationError, checked_output, evaluate
    from fastmm.cli.inference import Inference
    from fastmm.cli.rows import require, scorable_rows, skips_bad_rows
    from fastmm.rewards.comparison import check_reference
    from fastmm.utils import processes

    processes.connect()
    output = checked_output(flags["output"]) if "output" in flags else None
    if output is not None:
        require_apart(output, flags["data"])
    rewards = rewards_named(flags["reward"])
    inference = Inference(flags)
    rows = inference.rows()
    require(partial(check_reference, rewards=rewards), rows, flags["data"], skips_bad_rows(flags))

    policy = inference.load()
    if skips_bad_rows(flags):
        rows = scorable_rows(rows, rewards, policy.reader)
    try:
        result = evaluate(policy.model, policy.processor, rows, rewards, spread=True, **inference.arguments)
    except EvaluationError as error:
        processes.in_first(partial(keeping_replies, error, output))
    if processes.is_first():
        print(result)
        if output is not None:
            result.save(output)
