"""Finding each row's `Prompt` at the places where TRL would run the processor again.

TRL passes prompts and completions around as lists of token ids. Those that fastmm gives it are subclasses of `list`,
which keep a reference to their `Prompt` or `Completion`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from PIL.Image import Image

from fastmm.data import messages
from fastmm.data.columns import same
from fastmm.data.parts import Part
from fastmm.patches.online.adapter import Tools
from fastmm.patches.online.rows import LoadedRow, Messages, RowLoader
from fastmm.prompts.builder import PromptBuilder
from fastmm.prompts.image_parts import as_seen
from fastmm.prompts.image_sizing import has_image_bounds
from fastmm.prompts.prompt import Continuation, Prompt
from fastmm.training.types import Completion

RowImages = Sequence[Image] | None
Images = Sequence[RowImages] | None  # as TRL holds them
Result = TypeVar("Result")


class _TokenIds(list[int]):
    def __reduce__(self) -> tuple[type, tuple[list[int]]]:
        return list, (list(self),)  # other processes and vLLM get the ids alone


class PromptIds(_TokenIds):
    """Token ids that begin with those of `prompt`. TRL's tool loop adds to them, and `prompt` stays."""

    def __init__(self, ids: Iterable[int], prompt: Prompt) -> None:
        super().__init__(ids)
        self.prompt = prompt

    def __add__(self, more: list[int]) -> "PromptIds":  # type: ignore[override]
        return PromptIds([*self, *more], self.prompt)


class CompletionIds(_TokenIds):
    """The tokens of `completion`. A slice of them, or a list that extends them, is a plain list."""

    def __init__(self, completion: Completion) -> None:
        super().__init__(completion.tokens)
        self.completion = completion

    def __radd__(self, earlier: list[int]) -> "CompletionIds":
        """Keep the last turn's finish reason when TRL's tool loop prepends the earlier turns."""
        return CompletionIds(Completion([*earlier, *self], None, finish_reason=self.completion.finish_reason))


def ids_for_trl(prompt: Prompt) -> PromptIds:
    """Return a prompt's ids for TRL. A speech prompt's negative ids become 0, since TRL decodes them for its logs."""
    return PromptIds(prompt.ids.clamp(min=0).tolist(), prompt)


def prompt_of(ids: list[int]) -> Prompt | None:
    """Return the ids' `Prompt`, or None if vLLM or a `rollout_func` made them."""
    return ids.prompt if isinstance(ids, PromptIds) else None


def completion_of(ids: list[int], logprobs: list[float] | None) -> Completion:
    """Return the engine's `Completion` for these ids, or a new one with `logprobs` if another sampler made them."""
    if isinstance(ids, CompletionIds) and ids == ids.completion.tokens:
        return ids.completion
    return Completion(list(ids), logprobs)


def from_messages(
    loader: RowLoader, rows: Sequence[LoadedRow], conversations: Sequence[Messages], tools: Sequence[Tools]
) -> list[Prompt]:
    """The loaded rows' prompts, or new ones where an environment, a tool or a subclass has changed the messages."""

    def find(conversation: Messages, _media: list[Part], tools: Tools, row: LoadedRow | None) -> Prompt:
        if row is not None and row.prompt is not None and _same_messages(conversation, row.fields["prompt"]):
            return row.prompt
        return loader.encode(conversation, tools, {} if row is None else row.fields)

    known = rows if len(rows) == len(conversations) else [None] * len(conversations)
    media = map(messages.media_parts, conversations)  # equal strings may stand for different media
    return _once_per_group(find, zip(conversations, media, tools, known, strict=True))


def ids_of_later_turn(conversation: Prompt, first_turn: Iterable[Prompt]) -> PromptIds:
    """Return a conversation's ids, tied to the first turn's prompt if TRL has rendered it anew after a tool call."""
    ids = ids_for_trl(conversation)
    begun = [prompt for prompt in first_turn if conversation.ids[: len(prompt)].equal(prompt.ids)]
    if begun and not conversation.media:
        return PromptIds(ids, max(begun, key=len))
    return ids


def for_sampling(
    builder: PromptBuilder, prompt_ids: Sequence[list[int]], images: Images, budget: int | None
) -> list[Continuation]:
    """The prompts behind `prompt_ids`, with what tools have added. `budget` is for all of a row's turns together."""

    def find(ids: list[int], prompt: Prompt | None, row_images: RowImages) -> Continuation:
        if prompt is None:
            return Continuation(builder.adopt(ids, [{"type": "image", "image": image} for image in row_images or ()]))
        tokens = ids[len(prompt) :]
        remaining = budget and max(1, budget - len(tokens))
        return Continuation(prompt, tokens, _added_images(prompt, row_images), builder.adopt, remaining)

    known_prompts = map(prompt_of, prompt_ids)
    return _once_per_group(find, zip(prompt_ids, known_prompts, images or [None] * len(prompt_ids), strict=True))


def for_scoring(
    builder: PromptBuilder,
    conversations: Sequence[Messages],
    prompt_ids: Sequence[list[int]],
    completion_ids: Sequence[list[int]],
    images: Images,
) -> list[Continuation]:
    """Return each row's sampled prompt, with its completion and the images that tools returned in it."""

    def find(ids: list[int], prompt: Prompt | None, media: list[Part]) -> Prompt:
        if prompt is None:
            return builder.adopt(ids, media)
        return Continuation(prompt, ids[len(prompt) :]).whole  # which is the prompt, unless a subclass has added to it

    known_prompts = map(prompt_of, prompt_ids)
    found = _once_per_group(find, zip(prompt_ids, known_prompts, map(messages.media_parts, conversations), strict=True))
    rows = zip(found, completion_ids, images or [None] * len(found), strict=True)
    return [Continuation(prompt, ids, _added_images(prompt, added), builder.adopt) for prompt, ids, added in rows]


def images_of(loader: RowLoader, prompts: Sequence[Prompt]) -> Images:
    """Each row's pictures. vLLM has the checkpoint's own processor, so it gets them at the policy's size."""

    def pictures(prompt: Prompt) -> list[Image]:
        if not loader.trl.uses_vllm:
            return _pictures(prompt)
        parts, processor = [part for part in prompt.parts if part["type"] == "image"], loader.trl.processor
        return [as_seen(processor, part) if has_image_bounds(processor) else part.array for part in parts]

    images = [list(own) or None for own in _once_per_group(pictures, ((prompt,) for prompt in prompts))]
    return images if any(images) else None


def pictures_in(segments: Sequence[Prompt]) -> list[Image]:
    return [picture for segment in segments for picture in _pictures(segment)]


def as_texts(loader: RowLoader, rows: Sequence[LoadedRow]) -> list[str]:
    """Return the prompts as text, for releases that render them first. Only vLLM needs their special tokens."""
    texts = []
    for row in rows:
        assert row.prompt is not None  # those releases have no environments
        texts.append(loader.trl.tokenizer.decode(ids_for_trl(row.prompt), skip_special_tokens=not loader.trl.uses_vllm))
    return texts


def _same_messages(left: Messages, right: Messages) -> bool:
    """Whether two conversations are equal, taking a string and a list of one text part as the same content."""
    if isinstance(left, str) or isinstance(right, str):
        return same(left, right)
    return same(messages.with_parts(left), messages.with_parts(right))


def _pictures(prompt: Prompt) -> list[Image]:
    return [part.medium for part in prompt.parts if part["type"] == "image"]


def _added_images(prompt: Prompt, images: RowImages) -> Sequence[Image]:
    """Return the images from tools, which TRL has appended to the prompt's own."""
    return (images or ())[len(_pictures(prompt)) :]


def _once_per_group(function: Callable[..., Result], calls: Iterable[tuple[object, ...]]) -> list[Result]:
    """Call `function` with each tuple of arguments. Consecutive equal tuples share one call and its result."""
    results: list[Result] = []
    previous = None
    for arguments in calls:
        if same(arguments, previous):
            results.append(results[-1])
        else:
            results.append(function(*arguments))
        previous = arguments
    return results
