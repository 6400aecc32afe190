"""Counting what a run does on a GPU, or on its stand-in."""

import logging
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

import transformers

from fastmm.engine.generation.cuda_graph import CudaGraphs
from fastmm.utils import gpu
from fastmm.utils.logging import _said, logger


@dataclass
class Watch(transformers.TrainerCallback):
    """As a trainer's callback, it keeps the graphs' counts for each step apart."""

    captures: list = field(default_factory=lambda: [0])
    replays: list = field(default_factory=lambda: [0])
    eager_steps: int = 0
    with_ended_rows: int = 0  # steps that computed a slot whose row had ended
    kernels: Counter = field(default_factory=Counter)  # Triton launches, but for those in replays
    notices: list = field(default_factory=list)

    @property
    def slow_notices(self):
        return [line for line in self.notices if "slow" in line]

    def on_step_end(self, *args, **kwargs):
        self.captures.append(0)
        self.replays.append(0)


@contextmanager
def watching():
    watch = Watch()
    capture, run, launch = CudaGraphs.capture, CudaGraphs.run, gpu.launch

    def counted_capture(graphs, steps):
        capture(graphs, steps)
        watch.captures[-1] += len(graphs)

    def counted_run(graphs, slots, step):
        watch.replays[-1] += len(graphs) > 0
        watch.eager_steps += len(graphs) == 0
        watch.with_ended_rows += slots > len(step.__self__.sequences)
        run(graphs, slots, step)

    def counted_launch(kernel, *arguments, **options):
        watch.kernels[kernel.fn.__name__] += 1
        launch(kernel, *arguments, **options)

    handler = logging.Handler()
    handler.emit = lambda record: watch.notices.append(record.getMessage())
    _said.clear()
    logger.addHandler(handler)
    try:
        with (
            patch.multiple(CudaGraphs, capture=counted_capture, run=counted_run),
            patch.object(gpu, "launch", counted_launch),
        ):
            yield watch
    finally:
        logger.removeHandler(handler)
