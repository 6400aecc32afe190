"""What `check` found."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import accumulate

from fastmm.media.video import MIN_FRAMES
from fastmm.prompts.budget import Budget
from fastmm.prompts.prompt import Prompt

MAX_LISTED = 50


@dataclass
class Report:
    """Its size does not grow with the number of rows. `print` it, or read `ok`."""

    budget: Budget
    rows: int = 0
    faults: list[str] = field(default_factory=list)  # the first few
    fault_count: int = 0
    over_budget: int = 0  # rows that do not fit as they are, whether they can be made to or not
    remarks: list[str] = field(default_factory=list)
    _histograms: defaultdict[str, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    _notes: dict[str, tuple[str, int]] = field(default_factory=dict)
    _video: dict[str, int] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return not self.fault_count

    @property
    def tokens(self) -> dict[str, tuple[int, int]]:
        """The median and the largest count, for each medium among the rows that have it, and for the "total"."""
        return {kind: (_median(counts), max(counts)) for kind, counts in self._histograms.items()}

    @property
    def suggestions(self) -> list[dict[str, int]]:
        """Each is a change of settings under which the rows over budget would fit as they are."""
        if not self.over_budget:
            return []
        budget, largest, found = self.budget, self.tokens["total"][1], []
        if budget.context is None or largest + budget.completion <= budget.context:
            found.append({"max_seq_length": largest + budget.completion})
        elif largest < budget.context:
            found.append({"max_seq_length": budget.context, "max_completion_length": budget.context - largest})
        if found and largest > (budget.max_prompt_length or largest):
            found[0]["max_prompt_length"] = largest
        return [*found, self._video] if self._video else found

    def add_fault(self, message: str) -> None:
        self.fault_count += 1
        if len(self.faults) < MAX_LISTED:
            self.faults.append(message)

    def add_prompt(self, number: int, prompt: Prompt) -> None:
        tokens = prompt.wanted_tokens or prompt.tokens
        for kind, count in {**tokens, "total": sum(tokens.values())}.items():
            self._histograms[kind][count] += 1
        self.over_budget += sum(tokens.values()) > self.budget.target
        for topic, note in prompt.notes.items():
            first, count = self._notes.get(topic, (f"Row {number}: {note}", 0))
            self._notes[topic] = first, count + 1
        for clip in (part.medium for part in prompt.parts if part["type"] == "video" and prompt.wanted_tokens):
            fitted = {"video_max_frames": max(MIN_FRAMES, len(clip.frames) // 2 * 2), "video_max_pixels": clip.pixels}
            self._video = {name: min(value, self._video.get(name, value)) for name, value in fitted.items()}

    def __str__(self) -> str:
        lines = [f"{'Tokens':<8}{'rows':>8}{'median':>9}{'largest':>9}"] if self._histograms else []
        for kind, (median, largest) in sorted(self.tokens.items(), key=lambda item: (item[0] == "total", item[0])):
            lines.append(f"{kind:<8}{self._histograms[kind].total():>8}{median:>9}{largest:>9}")
        if self._histograms and self.budget.target < float("inf"):
            lines += ["", f"{self.over_budget} row(s) over budget: {self.budget.explain(self.budget.target)}."]
        for settings in self.suggestions:
            lines.append("  This would fit: " + ", ".join(f"{name}={value}" for name, value in settings.items()))
        lines += [f"\n{note} ({count} row(s) in all)" for note, count in self._notes.values()]
        lines += [f"\n{remark}" for remark in self.remarks]
        lines += [f"\nFAULT {fault}" for fault in self.faults]
        if self.fault_count > len(self.faults):
            lines.append(f"\n... and {self.fault_count - len(self.faults)} more")
        return "\n".join([*lines, f"\n{self.rows} row(s) checked, {self.fault_count} fault(s)."]).lstrip()


def _median(counts: Counter[int]) -> int:
    values = sorted(counts)
    below = accumulate(counts[value] for value in values)
    return next(value for value, seen in zip(values, below, strict=True) if 2 * seen >= counts.total())
