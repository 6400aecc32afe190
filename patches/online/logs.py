"""A rollout in the logs: in TRL's table of completions, and as the groups behind the report."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from accelerate.utils import gather_object
from torch import Tensor

from fastmm.data.messages import media_parts
from fastmm.media.sources import describe, without_secrets
from fastmm.patches.online.adapter import SAMPLES
from fastmm.patches.online.rewards import rows_without_padding
from fastmm.patches.online.rows import LoadedRow
from fastmm.patches.online.state import RunState
from fastmm.patches.trainer.adapter import Batch
from fastmm.report.groups import Group, add_completion, new_group
from fastmm.rewards.comparison import reference_of


def add_to_trls_table(run: RunState) -> None:
    """Add each completion's row number, media and reference answer to TRL's table."""
    if run.trl.args.log_completions:
        parts = [media_parts(row.fields.get("prompt", "")) for row in run.rows]
        columns: dict[str, list[Any]] = {
            "row": [row.number for row in run.rows],
            "media": [", ".join(describe(part.get(part["type"])) for part in own) for own in parts],
            "reference": [reference_of(row.fields, run.trl.reward_functions) for row in run.rows],
        }
        run.trl.log_columns(columns)


def gather_with_media_named(gather: Callable[[Any], Any], entries: object) -> object:
    """Gather for TRL's table, which cannot store a video or a sound, with the name of each in its place."""
    return gather(_with_media_named(entries))


def _with_media_named(entry: object) -> object:
    if isinstance(entry, list):
        return [_with_media_named(item) for item in entry]
    if not isinstance(entry, dict):
        return entry
    kind = entry.get("type")
    if kind in ("video", "audio"):
        return {"type": kind, kind: describe(entry.get(kind))}
    if kind == "image" and isinstance(entry.get(kind), str):
        return {**entry, kind: without_secrets(entry[kind])}
    if "content" in entry:
        return {**entry, "content": _with_media_named(entry["content"])}
    return entry


def note_groups(run: RunState, rows: Sequence[LoadedRow], batch: Batch, rewards: Tensor | None) -> None:
    """Keep a rollout as plain data, in case this step is logged. Every process must call this."""
    trl = run.trl
    if not trl.args.log_completions:
        return
    start = trl.accelerator.process_index * len(rows)
    size = trl.group_size if trl.is_training else trl.evaluation_group_size
    by_row = None if rewards is None else rewards.tolist()
    advantages = batch["advantages"].flatten().tolist() if "advantages" in batch else []
    pieces: dict[int, Group] = {}
    for index, (row, sample) in enumerate(zip(rows, batch[SAMPLES], strict=True)):
        place = (start + index) // size
        if place not in pieces:
            reference = reference_of(row.fields, trl.reward_functions)
            pieces[place] = new_group(row.number, row.fields.get("prompt", ""), sample.prompt.parts, reference)
        completion = sample.completion
        text = f"({len(completion.frames)} frames)" if completion.frames else _decoded(run, completion.tokens)
        by_name = {} if by_row is None else dict(zip(trl.reward_names, by_row[start + index], strict=True))
        add_completion(pieces[place], text, "length" if trl.is_truncated(completion) else "stop", by_name)
        pieces[place]["advantages"] += advantages[index : index + 1]
    gathered = groupby(gather_object(list(pieces.items())), lambda piece: piece[0])
    run.logged_groups = [_as_one([group for _, group in same_place]) for _, same_place in gathered]
    if not trl.is_training:
        del run.logged_groups[rows_without_padding(trl, len(run.logged_groups) * size) // size :]


def _decoded(run: RunState, tokens: list[int]) -> str:
    return run.trl.tokenizer.decode(tokens, skip_special_tokens=True)


def _as_one(pieces: list[Group]) -> Group:
    """Join the parts of a group that several processes have shared."""
    group, *others = pieces
    for other in others:
        group["completions"] += other["completions"]
        group["finish_reasons"] += other["finish_reasons"]
        group["advantages"] += other["advantages"]
        for name, rewards in other["rewards"].items():
            group["rewards"][name] += rewards
    return group
