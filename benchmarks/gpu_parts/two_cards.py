"""A model that `device_map` splits over two cards: the exact update, and graphs and fusion on both."""

import torch

from gpu_parts.context import Context
from gpu_parts.kernel_tests import run_tests

FILES = ("engine/test_split_models.py", "engine/scoring/test_prefix_grad.py")  # they take two real cards if they can


def run(context: Context) -> None:
    what = "a model split over two cards"
    if torch.cuda.device_count() == 1:
        context.add_row(what, outcome="skipped: it needs two GPUs")
        return
    run_tests(context, what, "transformers on the host", [*FILES, *(["-k", "cut_only_where"] if context.small else [])])
