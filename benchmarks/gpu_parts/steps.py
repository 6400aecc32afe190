"""Whole steps beside Unsloth and stock TRL, with random weights at the shapes and settings that users run."""

import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import turns
from loaders import SavedAdapter, save_adapter
from phases import StepResult
from side import Job, Outcome, run_in_own_process
from workloads import Workload

from gpu_parts.checkpoints import model_name, random_checkpoint
from gpu_parts.context import FAILED, PEERS, Context, format_precision, format_seconds, gpu_is_smaller_than, half_dtypes
from support.shapes import QWEN3_5_9B, QWEN3_VL_2B, QWEN3_VL_8B, Shape

# The targets. A miss is reported, and does not fail the check.
SPEED_OVER_UNSLOTH = {"t4": 3, "2b": 3, "a40": 2, "sft": 1.5, "dpo": 2}
MEMORY_OVER_UNSLOTH = 1.0
MAX_COMPILATIONS = 20  # before the first step ends, with cold caches
MAX_WARM_UP_SECONDS = 30

_building = threading.Lock()  # a model without weights is built by patching torch for the whole process
SECONDS_TO_REPORT = 5  # a side is stopped this long before its part would be, so that it gets a row of its own

# The settings of Unsloth's Qwen3-VL (8B) vision GRPO notebook, with completions as long as in its saved run on a T4.
T4_NOTEBOOK = Workload(
    images=1,
    image_side=512,
    group=2,
    batch=2,
    new_tokens=405,
    beta=0.0,
    four_bit=True,
    dtype=torch.float16,
    settings={
        "optim": "adamw_8bit",
        "loss_type": "dr_grpo",
        "importance_sampling_level": "sequence",
        "max_grad_norm": 0.1,
        "learning_rate": 5e-6,
    },
    memory_cap=15 * 10**9,
)
# The settings of a user's two-image run on an A40. The sizes of the model, images and completions are chosen here.
A40_REPORT = Workload(
    images=2,
    group=4,
    batch=1,
    new_tokens=256,
    beta=0.04,
    train_encoder=True,
    dtype=torch.bfloat16,
    settings={"optim": "adamw_8bit", "loss_type": "vespo", "importance_sampling_level": "sequence"},
    memory_cap=48 * 10**9,
)
# The batch and the adapter of Unsloth's vision SFT notebooks, in the card and the precision that they run on.
SFT_NOTEBOOK = replace(T4_NOTEBOOK, method="SFT", rows=8, batch=2, train_encoder=True, settings={"optim": "adamw_8bit"})
DPO_PAIRS = replace(SFT_NOTEBOOK, method="DPO", rows=4, answer_tokens=(16, 64))


def run_sft(context: Context) -> None:
    _compare(context, QWEN3_VL_8B, SFT_NOTEBOOK)


def run_dpo(context: Context) -> None:
    _compare(context, QWEN3_VL_8B, DPO_PAIRS)


def run_2b(context: Context) -> None:
    settings = {"optim": "adamw_torch_fused"}  # TRL's default, where Unsloth would choose its own
    workloads = [Workload(four_bit=True, dtype=dtype, settings=settings) for dtype in (torch.float16, torch.bfloat16)]
    _run_all(context, [partial(_compare, context, QWEN3_VL_2B, workload) for workload in workloads])


def run_t4(context: Context) -> None:
    _compare(context, QWEN3_VL_8B, T4_NOTEBOOK)


def run_a40(context: Context) -> None:
    if not context.small and gpu_is_smaller_than(40e9):
        context.add_row(f"step of {QWEN3_5_9B.name}", outcome="skipped: it needs a GPU of 40 GB")
        return
    _compare(context, QWEN3_5_9B, A40_REPORT)


def _compare(context: Context, shape: Shape, workload: Workload) -> None:
    """fastmm runs first and has its rows written, so that a slow or failing peer costs nothing of them."""
    options = context.step_options
    if options.dtype not in (None, workload.dtype):
        return
    precision = format_precision(4 if workload.four_bit else None, workload.dtype)
    what = f"step of {model_name(context, shape)}, {precision}"
    if workload.dtype not in half_dtypes():
        context.add_row(what, outcome="skipped: this GPU has no bf16")
        return
    with _building:
        workload = replace(workload, model=str(random_checkpoint(context, shape)))
    if context.small:
        workload = replace(workload, new_tokens=3, answer_tokens=(1, 3))

    with tempfile.TemporaryDirectory() as folder:
        with _building:
            adapter = save_adapter(workload, Path(folder))
        results: dict[str, StepResult] = {}

        def run(side: str) -> None:
            with context.attempt(what) if side == "fastmm" else context.attempt_peer(what, PEERS[side]):
                outcome = _run_side(context, side, workload, adapter)
                results[side] = outcome.result
                if side == "fastmm":
                    _report_fastmm(context, what, outcome)
                else:
                    context.add_row(f"{what}, each step", PEERS[side], _format_summary(outcome))

        turns.leave()  # the sides' own processes use the card from here on
        _run_all(context, [partial(run, side) for side in options.sides])
    for side in PEERS:
        if side in results and "fastmm" in results:
            _report_ratios(context, what, side, results[side], results["fastmm"])


def _run_all(context: Context, jobs: Sequence[Callable[[], None]]) -> None:
    with ThreadPoolExecutor(len(jobs) if context.step_options.together else 1) as pool:
        list(pool.map(lambda job: job(), jobs))


def _run_side(context: Context, side: str, workload: Workload, adapter: SavedAdapter) -> Outcome:
    """Each side of each case has caches of its own, so they are cold unless `--keep` holds an earlier run's."""
    options = context.step_options
    case = f"{context.part}-{str(workload.dtype).removeprefix('torch.')}"
    caches = context.folder / "caches" / (f"{case}-small" if context.small else case) / side
    profile = options.profiles / f"{case}.txt" if options.profiles and side == "fastmm" else None
    job = Job(side, workload, adapter, options.steps - 1, caches, profile)
    packages = options.unsloth_packages if side == "unsloth" else None
    return run_in_own_process(job, packages, timeout=context.deadline - time.time() - SECONDS_TO_REPORT)


def _report_fastmm(context: Context, what: str, outcome: Outcome) -> None:
    context.add_row(f"{what}, by phase", ours=_format_phases(outcome.result))
    context.add_row(f"{what}, each step", ours=_format_summary(outcome))
    for notice in outcome.slow_notices:
        context.add_row(f"{what}, notice of a slower path", ours=notice, outcome=FAILED)

    first_step, whole_run = outcome.warm_ups[0], outcome.warm_ups[len(outcome.result.later)]
    is_met = first_step.compilations <= MAX_COMPILATIONS and first_step.seconds <= MAX_WARM_UP_SECONDS
    context.add_row(
        f"{what}, compiling and autotuning",
        "the target",
        f"{MAX_COMPILATIONS} compilations, {MAX_WARM_UP_SECONDS} s",
        f"to the end of the first step: {first_step}. In the whole run: {whole_run}",
        _format_target(is_met) if outcome.had_cold_caches else "not judged: the caches were warm",
    )


def _report_ratios(context: Context, what: str, side: str, theirs: StepResult, ours: StepResult) -> None:
    """A side's step is the fastest after its first, since a side that compiles may do so again in its second."""
    peer = PEERS[side]
    their_step, our_step = min(theirs.later), min(ours.later)
    speed, memory = their_step / our_step, ours.peak / theirs.peak
    speed_outcome, memory_outcome = f"{speed:.2f}x the speed", f"{memory:.2f}x the memory"
    if side == "unsloth":
        required = SPEED_OVER_UNSLOTH[context.part]
        speed_outcome += f": {_format_target(speed >= required)} of {required}x"
        memory_outcome += f": {_format_target(memory <= MEMORY_OVER_UNSLOTH)} of {MEMORY_OVER_UNSLOTH}x"
    context.add_row(what, peer, format_seconds(their_step), format_seconds(our_step), speed_outcome)
    if not context.step_options.together:
        context.add_timing(f"first {what}", peer, theirs.first, ours.first)
    context.add_row(f"{what}, peak memory", peer, _format_bytes(theirs.peak), _format_bytes(ours.peak), memory_outcome)


def _format_target(is_met: bool) -> str:
    return "meets the target" if is_met else "misses the target"


def _format_bytes(count: int) -> str:
    return f"{count / 1e9:.2f} GB"


def _format_summary(outcome: Outcome) -> str:
    result = outcome.result
    steps = ", ".join(map(format_seconds, [result.first, *result.later]))
    memory = f"peak {_format_bytes(result.peak)}"
    if result.peak_reserved:
        memory += f", {_format_bytes(result.peak_reserved)} reserved"
    return f"{steps}; {memory}; {'cold' if outcome.had_cold_caches else 'warm'} caches; {outcome.versions}"


def _format_phases(result: StepResult) -> str:
    return ", ".join(f"{name} {seconds:.2f} s" for name, seconds in result.phases.items())
