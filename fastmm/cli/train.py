"""`fastmm train`: any of TRL's trainers on data as it is, with every setting as a flag or in a YAML file."""

from typing import Any

from fastmm.cli.flags import LOADING, LORA, PROMPTING, SELECTION, TRAINING, Given
from fastmm.cli.parsing import Command

_COMMON = """method model data output_dir reward held_out eval_data columns template system limit teacher
    learning_rate num_train_epochs max_steps max_completion_length max_pixels load_in_16bit processes config"""

COMMAND = Command(
    "train",
    "Train a model. Run again on the same folder, it resumes.",
    "--model NAME --data SOURCE --output_dir FOLDER [settings]",
    common=_COMMON.split(),
    others=["eval_split", *SELECTION, *TRAINING, *LOADING, *LORA, *PROMPTING],
    required=["model", "data", "output_dir"],
    has_trainer_flags=True,
)


def run(**flags: Any) -> int:
    from fastmm.cli.runs.spreading import run_job

    run_job(_train, flags)
    return 0


def _train(flags: Given) -> None:
    """What each process does."""
    from fastmm.cli.runs.job import Job
    from fastmm.cli.runs.training import start_or_resume

    start_or_resume(Job.from_flags(flags))
