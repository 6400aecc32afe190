"""`evaluate`: a model's rewards on some rows, with their uncertainty."""

import json
import math
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from torch import nn

from fastmm.api.generation import RowOutput, generate_in_chunks, policy_and_settings
from fastmm.data.rows import Rows, without_media
from fastmm.report import page
from fastmm.report.groups import Group, add_completion, new_group, without_thumbnails
from fastmm.rewards.calling import RewardFunction, call_reward, name_of, trl_arguments, unique_names
from fastmm.rewards.comparison import check_references, reference_of
from fastmm.rewards.completions import CompletionReader
from fastmm.utils.hf_compat import Processor
from fastmm.utils.logging import warn_once


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The figures are by the reward function's name. Each is over the rows to which that function applies."""

    model: str
    mean: dict[str, float]
    stderr: dict[str, float]  # of the mean. A row counts once, however many completions it has.
    best_of_n: dict[str, float]  # the mean of each row's best reward
    rows: list[Group]  # each has `row`, `prompt`, `media`, `reference`, `completions`, `finish_reasons` and `rewards`

    @classmethod
    def of(cls, model: str, rows: list[Group]) -> "Evaluation":
        """Summarise the rows."""
        mean, stderr, best = {}, {}, {}
        for name in rows[0]["rewards"]:
            by_row = [[reward for reward in row["rewards"][name] if reward is not None] for row in rows]
            means = [statistics.fmean(rewards) for rewards in by_row if rewards]
            mean[name] = statistics.fmean(means) if means else math.nan
            stderr[name] = statistics.stdev(means) / math.sqrt(len(means)) if len(means) > 1 else math.nan
            best[name] = statistics.fmean(max(rewards) for rewards in by_row if rewards) if means else math.nan
        return cls(model, mean, stderr, best, rows)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a page that shows each row (`.html`), or one line for each row (`.jsonl`)."""
        file = checked_output(path)
        if file.suffix.lower() == ".html":
            text = page.evaluation_page(self.model, self._table(), self.rows)
        else:
            text = "".join(f"{json.dumps(without_thumbnails(row))}\n" for row in self.rows)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        padded = [[name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])] for name, *figures in table]
        return "\n".join("  ".join(cells) for cells in padded)

    def _repr_html_(self) -> str:
        lines = []
        for index, cells in enumerate(self._table()):
            tag = "td" if index else "th"
            lines.append("".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells))
        return f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table>"

    def _table(self) -> list[list[str]]:
        n = len(self.rows[0]["completions"])
        columns = {"mean": self.mean, "stderr": self.stderr}
        if n > 1:
            columns[f"best of {n}"] = self.best_of_n
        lines = [[name, *(f"{column[name]:.3f}" for column in columns.values())] for name in self.mean]
        return [[f"{len(self.rows)} rows", *columns], *lines]


def evaluate(
    model: nn.Module,
    processor: Processor,
    rows: Rows,
    reward_funcs: RewardFunction | Sequence[RewardFunction],
    n: int = 1,
    *,
    progress: bool = True,
    **others: Any,
) -> Evaluation:
    """Generate `n` replies for each row, and call the reward functions on them as the trainer does.

    `others` are the other arguments of `generate`.
    """
    rewards = _by_name(reward_funcs)
    policy, settings = policy_and_settings(model, processor, n=n, **others)
    rows = policy.dataset(rows)
    check_references(without_media(rows), list(rewards.values()))
    base = policy.structure.base
    reader = CompletionReader(base.config, processor)
    groups = []
    for chunk in generate_in_chunks(policy, rows, settings, progress):
        groups += _scored(chunk, rewards, reader)
    if not groups:
        raise ValueError("The dataset is empty. Give it at least one row.")

    reasons = [reason for group in groups for reason in group["finish_reasons"]]
    if reasons.count("length") > len(reasons) / 2 and not settings.min_new_tokens:
        cut = f"{reasons.count('length')} of {len(reasons)} replies were cut at max_new_tokens"
        warn_once(f"{cut}, so the rewards judge unfinished answers.", "evaluation cut")
    return Evaluation.of(base.name_or_path, groups)


def checked_output(path: str | os.PathLike[str]) -> Path:
    """Refuse a name under which an evaluation cannot be saved."""
    file = Path(path).expanduser()
    if file.suffix.lower() not in (".html", ".jsonl") or file.is_dir():
        raise ValueError(f"An evaluation cannot be saved as {file}. Name a file that ends in .html or .jsonl.")
    return file


def _by_name(given: RewardFunction | Sequence[RewardFunction]) -> dict[str, RewardFunction]:
    functions: Sequence[Any] = given if isinstance(given, (list, tuple)) else [given]
    if not functions:
        raise ValueError("reward_funcs is empty. Give at least one function, or use generate.")
    for function in functions:
        if not callable(function) or isinstance(function, nn.Module):
            raise TypeError(f"reward_funcs holds {function!r:.60}. Give functions, such as rewards.exact_match().")
        if getattr(function, "__module__", None) == "fastmm.rewards" and "." not in function.__qualname__:
            raise TypeError(f"{function.__name__} makes a reward function. Call it, as in {function.__name__}().")
    return dict(zip(unique_names(map(name_of, functions)), functions, strict=True))


def _scored(chunk: Sequence[RowOutput], rewards: dict[str, RewardFunction], reader: CompletionReader) -> list[Group]:
    rows, completions, ids = [], [], []
    for output in chunk:
        for reply in output.replies:
            rows.append(output.row)
            completions.append(reader.from_text(reply.text, reply.token_ids, output.prompt, output.row))
            ids.append(reply.token_ids)
    arguments = trl_arguments(rows, completions, ids)
    pending = {name: call_reward(name, function, arguments) for name, function in rewards.items()}
    values = {name: iter(future.result()) for name, future in pending.items()}

    groups = []
    for output in chunk:
        reference = reference_of(output.row, list(rewards.values()))
        group = new_group(output.number, output.row["prompt"], output.prompt.parts, reference)
        for reply in output.replies:
            add_completion(group, reply.text, reply.finish_reason, {name: next(own) for name, own in values.items()})
        groups.append(group)
    return groups
