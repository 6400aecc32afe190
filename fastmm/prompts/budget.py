"""Counting a prompt's tokens against the room that there is. Video is made smaller to fit; no medium is ever cut."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fastmm.errors import RowError
from fastmm.media.video import MIN_FRAMES, MIN_PIXELS, Clip
from fastmm.prompts.media_loader import Decoded
from fastmm.prompts.prompt import Prompt


@dataclass(frozen=True)
class Budget:
    context: int | None = None  # the model's own limit
    completion: int = 0
    max_prompt_length: int | None = None  # a limit, like the context
    max_seq_length: int | None = None  # a wish: video shrinks to meet it, but no row is refused for it

    @property
    def limit(self) -> float:
        """The most tokens that a prompt may have."""
        return min(
            math.inf if self.context is None else self.context - self.completion, self.max_prompt_length or math.inf
        )

    @property
    def target(self) -> float:
        return min(self.limit, math.inf if self.max_seq_length is None else self.max_seq_length - self.completion)

    def explain(self, room: float) -> str:
        if room == self.max_prompt_length:
            return f"max_prompt_length is {room}"
        whole = (
            f"the model's context of {self.context}" if room == self.limit else f"max_seq_length={self.max_seq_length}"
        )
        return f"{whole} leaves {room} after max_completion_length={self.completion}"


class OverBudget(RowError):
    def __init__(self, message: str, prompt: Prompt) -> None:
        super().__init__(message)
        self.prompt = prompt


def fit(prompt: Prompt, budget: Budget, encode: Callable[[Sequence[Decoded]], Prompt]) -> Prompt:
    """`prompt`, or what `encode` makes of its parts with smaller videos."""
    if len(prompt) <= budget.target:
        return prompt
    for room in dict.fromkeys((budget.target, budget.limit)):
        if len(prompt) <= room:
            return _noted(
                prompt,
                "over max_seq_length",
                f"{_excess(prompt, budget, budget.target)}. It runs whole, and takes more memory.",
            )
        if smaller := _shrunk(prompt, room, encode):
            before, after = (_clips(version)[0] for version in (prompt, smaller))
            message = (
                f"{_excess(prompt, budget, room)}. Its video was lowered from {_format(before)} to {_format(after)}, "
                f"which gives {len(smaller)} tokens. To choose for yourself, set video_max_frames and "
                "video_max_pixels, or give the prompt more room."
            )
            return replace(_noted(smaller, "video lowered", message), wanted_tokens=prompt.tokens)
    if not prompt.parts and budget.limit == budget.max_prompt_length:  # which is what that setting has always meant
        end = slice(-int(budget.limit), None)
        per_token_inputs = {name: mark[end] for name, mark in prompt.per_token_inputs.items()}
        cut = replace(
            prompt, ids=prompt.ids[end], per_token_inputs=per_token_inputs, tokens={"text": int(budget.limit)}
        )
        return _noted(cut, "text cut", f"{_excess(prompt, budget, budget.limit)}. Such text loses its beginning.")
    raise OverBudget(
        f"{_excess(prompt, budget, budget.limit)}. It is not cut to fit. Use fewer or smaller media or less "
        "text, or give it more room.",
        prompt,
    )


def _shrunk(prompt: Prompt, room: float, encode: Callable[[Sequence[Decoded]], Prompt]) -> Prompt | None:
    """About the largest version that fits. Each processor rounds and rescales in its own way, so this searches."""
    if not _clips(prompt):
        return None

    def version(share: float) -> Prompt:
        return encode([_reduced(part, share) if part["type"] == "video" else part for part in prompt.parts])

    low, high = min(MIN_FRAMES * MIN_PIXELS / (len(clip.frames) * clip.pixels) for clip in _clips(prompt)), 1.0
    best = version(min(low, high))
    if len(best) > room:
        return None
    while high > 1.1 * low and len(best) < 0.9 * room:
        middle = math.sqrt(low * high)
        if len(candidate := version(middle)) <= room:
            low, best = middle, max(best, candidate, key=len)
        else:
            high = middle
    return best


def _reduced(part: Decoded, share: float) -> Decoded:
    """`share` of the video's pixels, taken about equally from its frame rate and its frame size."""
    clip = part.medium
    stride = round(max(share**-0.5, MIN_PIXELS / clip.pixels / share))
    stride = max(1, min(stride, len(clip.frames) // MIN_FRAMES))
    return Decoded(part, clip.reduced(stride, clip.pixels * share * stride), part.notes)


def _clips(prompt: Prompt) -> list[Clip]:
    return [part.medium for part in prompt.parts if part["type"] == "video"]


def _format(clip: Clip) -> str:
    count, height, width, _ = clip.frames.shape
    return f"{count} frames of {width}x{height} at {clip.fps:.2g} fps"


def _excess(prompt: Prompt, budget: Budget, room: float) -> str:
    return f"A prompt has {prompt.summary}, but {budget.explain(room)}"


def _noted(prompt: Prompt, topic: str, message: str) -> Prompt:
    return replace(prompt, notes={**prompt.notes, topic: message})
