"""`evaluate`: a model's rewards on some rows, with their uncertainty."""

import json
import math
import os
import statistics
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from torch import nn

from fastmm.api.generation import RowOutput, generate_in_chunks, policy_and_settings
from fastmm.api.shares import Share
from fastmm.data.rows import Rows, without_media
from fastmm.report import page
from fastmm.report.groups import Group, add_completion, new_group, without_thumbnails
from fastmm.rewards.calling import RewardFunction, name_of, unique_names
from fastmm.rewards.comparison import check_references, reference_of
from fastmm.rewards.completions import CompletionReader
from fastmm.rewards.judging import Judge
from fastmm.rewards.models import RewardSource, as_function
from fastmm.rewards.scoring import Failure, SampledRow, Scorer
from fastmm.utils import processes
from fastmm.utils.hf_compat import Processor
from fastmm.utils.logging import warn_once

LARGE_PICTURE_ROWS = 2000  # later rows keep only thumbnails. No page has room for more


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
        header = [f"{len(self.rows)} rows", *columns]
        unscored = [sum(set(row["rewards"][name]) == {None} for row in self.rows) for name in self.mean]
        if any(unscored):
            header.append("rows with no score")
            lines = [[*line, str(count)] for line, count in zip(lines, unscored, strict=True)]
        return [header, *lines]


class EvaluationError(ValueError):
    """A reward function failed on some rows. `evaluation` has every reply, and None as that reward of those rows."""

    def __init__(self, message: str, evaluation: Evaluation) -> None:
        super().__init__(message)
        self.evaluation = evaluation

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.evaluation)


def evaluate(
    model: nn.Module,
    processor: Processor,
    rows: Rows,
    reward_funcs: RewardSource | Sequence[RewardSource],
    n: int = 1,
    *,
    reward_processing_classes: Processor | Sequence[Processor | None] | None = None,
    progress: bool = True,
    spread: bool | None = None,
    **others: Any,
) -> Evaluation:
    """Generate `n` replies for each row, and score them with reward functions or reward models as the trainer does.

    `others` are the other arguments of `generate`. A reward that fails raises an `EvaluationError` after the last row.

    Processes that all make this call share out the rows, and each gets the whole result. `spread=False` is for a call
    that only some make, and True for one that all are sure to make with the same rows.
    """
    policy, settings = policy_and_settings(model, processor, n=n, **others)
    rewards = _by_name(reward_funcs, reward_processing_classes, policy.reader.settings.chat_template_kwargs)
    rows = policy.dataset(rows)
    base = policy.structure.base
    share = Share.agreed(rows, [list(rewards), vars(settings), Path(base.name_or_path).name], spread)
    reader = CompletionReader(base.config, processor)
    scorer = Scorer(rewards)
    groups: list[Group] = []
    with processes.together() if share.count > 1 else nullcontext(), policy.gathered():
        check_references(without_media(rows), list(rewards.values()))
        for reward in rewards.values():
            if isinstance(reward, Judge):
                reward.check()
        shows_progress = progress and share.index == 0
        for chunk in generate_in_chunks(policy, rows, settings, shows_progress, blocks=share.blocks(rows)):
            groups += _scored(chunk, scorer, reader)
    groups = sorted(share.joined(groups), key=lambda group: group["row"] or 0)
    failures = _joined_failures(scorer.failures, share)
    if not groups:
        raise ValueError("The dataset is empty. Give it at least one row.")

    reasons = [reason for group in groups for reason in group["finish_reasons"]]
    if reasons.count("length") > len(reasons) / 2 and not settings.min_new_tokens:
        cut = f"{reasons.count('length')} of {len(reasons)} replies were cut at max_new_tokens"
        warn_once(f"{cut}, so the rewards judge unfinished answers.", "evaluation cut")
    evaluation = Evaluation.of(base.name_or_path, groups)
    if failures:
        first = next(iter(failures.values()))
        raise EvaluationError(_account(failures, len(groups)), evaluation) from first.error
    return evaluation


def checked_output(path: str | os.PathLike[str]) -> Path:
    """Refuse a name under which an evaluation cannot be saved."""
    file = Path(path).expanduser()
    if file.suffix.lower() not in (".html", ".jsonl") or file.is_dir():
        raise ValueError(f"An evaluation cannot be saved as {file}. Name a file that ends in .html or .jsonl.")
    return file


def _by_name(given: Any, tokenizers: Any, template_options: Mapping[str, object] | None) -> dict[str, RewardFunction]:
    sources = _as_list(given)
    if not sources:
        raise ValueError("reward_funcs is empty. Give at least one function, or use generate.")
    tokenizers = [None] * len(sources) if tokenizers is None else _as_list(tokenizers)
    if len(tokenizers) != len(sources):
        raise ValueError(
            f"reward_processing_classes has {len(tokenizers)} entries, and reward_funcs has {len(sources)}. "
            "Give one for each, with None for a function."
        )
    functions = [as_function(*pair, template_options) for pair in zip(sources, tokenizers, strict=True)]
    return dict(zip(unique_names(map(name_of, functions)), functions, strict=True))


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, (list, tuple)) else [given]


def _joined_failures(own: Mapping[str, Failure], share: Share) -> Mapping[str, Failure]:
    """Each reward's failures in all the processes, with the error of its earliest row."""
    if share.count == 1:
        return own
    sent = [(each.first_row, name, each.rows, processes.SentError.of(each.error)) for name, each in own.items()]
    failures: dict[str, Failure] = {}
    for first_row, name, rows, error in sorted(share.joined(sent), key=lambda entry: entry[0]):
        failures.setdefault(name, Failure(error.restored(), first_row)).rows += rows
    return failures


def _account(failures: Mapping[str, Failure], rows: int) -> str:
    """The message of an `EvaluationError`."""
    lines = [
        f"The reward '{name}' failed, and left {failure.rows} of {rows} rows without its score. "
        f"At row {failure.first_row}: {type(failure.error).__name__}: {failure.error}"
        for name, failure in failures.items()
    ]
    return "\n".join([*lines, "Every reply and every other score is kept in the evaluation."])


def _scored(chunk: Sequence[RowOutput], scorer: Scorer, reader: CompletionReader) -> list[Group]:
    sampled = []
    for output in chunk:
        replies = output.replies
        completions = [reader.from_text(reply.text, reply.token_ids, output.prompt, output.row) for reply in replies]
        sampled.append(SampledRow(output.number, output.row, completions, [reply.token_ids for reply in replies]))
    values = {name: iter(rewards) for name, rewards in scorer.score(sampled).items()}

    groups = []
    for output in chunk:
        reference = reference_of(output.row, list(scorer.functions.values()))
        group = new_group(output.number, output.row["prompt"], output.prompt.parts, reference)
        for reply in output.replies:
            add_completion(group, reply.text, reply.finish_reason, {name: next(own) for name, own in values.items()})
        for medium in group["media"] if output.number >= LARGE_PICTURE_ROWS else ():
            medium.pop("large", None)
        groups.append(group)
    return groups
