"""The result of `fastmm.check`: faults, token counts, and settings that would fit the rows into the budget."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median_low

from fastmm.media.video import MIN_FRAMES
from fastmm.prompts.budget import VIDEO_SHARE, Budget
from fastmm.prompts.decoded import clips_of
from fastmm.prompts.prompt import Prompt

MAX_LISTED = 50


@dataclass
class Findings:
    """What `check` found: `print` it, or read `ok`. Its size does not grow with the number of rows."""

    budget: Budget
    rows: int = 0
    faults: list[str] = field(default_factory=list)  # the first few
    fault_count: int = 0
    over_budget: int = 0  # rows that exceed the budget, including those that fit once cut or downscaled
    remarks: list[str] = field(default_factory=list)
    image_settings: dict[str, int] = field(default_factory=dict)  # under which the rows with images would fit
    # For each medium, how many rows have each count of tokens.
    _histograms: defaultdict[str, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    _first_notes: dict[str, str] = field(default_factory=dict)  # by topic
    _note_counts: Counter[str] = field(default_factory=Counter)
    _video_settings: dict[str, int] = field(default_factory=dict)  # the lowest to which any video was reduced
    _video_budget: int = 0  # the prompt length at which no video would be reduced

    @property
    def ok(self) -> bool:
        return not self.fault_count

    @property
    def tokens(self) -> dict[str, tuple[int, int]]:
        """The median and the largest count, for each medium among the rows that have it, and for the "total"."""
        return {kind: (median_low(counts.elements()), max(counts)) for kind, counts in self._histograms.items()}

    @property
    def suggestions(self) -> list[dict[str, int]]:
        """Alternative settings that would fit the rows over budget: longer limits, or smaller images and video."""
        if not self.over_budget:
            return []
        return list(filter(None, [self._length_settings(), self.image_settings | self._video_settings]))

    def add_fault(self, message: str) -> None:
        self.fault_count += 1
        if len(self.faults) < MAX_LISTED:
            self.faults.append(message)

    def add_prompt(self, prompt: Prompt) -> None:
        tokens = prompt.wanted_tokens or prompt.tokens
        for kind, count in {**tokens, "total": sum(tokens.values())}.items():
            self._histograms[kind][count] += 1
        self.over_budget += bool(prompt.wanted_tokens) or len(prompt) > self.budget.target
        if prompt.wanted_tokens:
            self._add_fitted_videos(prompt)

    def add_notes(self, number: int, notes: Mapping[str, str]) -> None:
        for topic, note in notes.items():
            self._first_notes.setdefault(topic, f"Row {number}: {note}")
            self._note_counts[topic] += 1

    def _add_fitted_videos(self, prompt: Prompt) -> None:
        for clip in clips_of(prompt.parts):
            self._video_budget = max(self._video_budget, math.ceil(clip.tokens_needed / VIDEO_SHARE))
            settings = {"video_max_frames": max(MIN_FRAMES, len(clip.frames) // 2 * 2), "video_max_pixels": clip.pixels}
            for name in settings if clip.token_side else ["video_max_frames"]:
                self._video_settings[name] = min(settings[name], self._video_settings.get(name, settings[name]))

    def _length_settings(self) -> dict[str, int]:
        """The limits that admit the longest prompt, or none if the model's context cannot hold it."""
        budget = self.budget
        longest = max(self.tokens["total"][1], self._video_budget)
        if budget.context is None or longest + budget.completion <= budget.context:
            settings = {"max_seq_length": longest + budget.completion}
        elif longest < budget.context:
            settings = {"max_seq_length": budget.context, "max_completion_length": budget.context - longest}
        else:
            return {}
        if budget.max_prompt_length and longest > budget.max_prompt_length:
            settings["max_prompt_length"] = longest
        return settings

    def __str__(self) -> str:
        paragraphs = []
        if self._histograms:
            paragraphs.append(self._token_table())
        if self._histograms and self.budget.target < float("inf"):
            paragraphs.append(self._budget_paragraph())
        for topic, note in self._first_notes.items():
            paragraphs.append(f"{note} ({self._note_counts[topic]} row(s) in all)")
        paragraphs += self.remarks
        paragraphs += [f"FAULT {fault}" for fault in self.faults]
        if self.fault_count > len(self.faults):
            paragraphs.append(f"... and {self.fault_count - len(self.faults)} more")
        paragraphs.append(f"{self.rows} row(s) checked, {self.fault_count} fault(s).")
        return "\n\n".join(paragraphs)

    def _token_table(self) -> str:
        lines = [f"{'Tokens':<8}{'rows':>8}{'median':>9}{'largest':>9}"]
        tokens = self.tokens
        for kind in (*sorted(tokens.keys() - {"total"}), "total"):
            median, largest = tokens[kind]
            lines.append(f"{kind:<8}{self._histograms[kind].total():>8}{median:>9}{largest:>9}")
        return "\n".join(lines)

    def _budget_paragraph(self) -> str:
        lines = [f"{self.over_budget} row(s) over budget: {self.budget.explain(self.budget.target)}."]
        for settings in self.suggestions:
            assignments = ", ".join(f"{name}={value}" for name, value in settings.items())
            rows = "them all" if "max_seq_length" in settings else "those with images or video"
            lines.append(f"  This would fit {rows}: {assignments}")
        return "\n".join(lines)
