"""Finding each row's `Prompt` at the places where TRL would run the processor again."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from accelerate.utils import gather_object
from PIL.Image import Image

from fastmm.data import messages
from fastmm.data.columns import same
from fastmm.data.parts import Part
from fastmm.media.sources import describe, without_secrets
from fastmm.patches.online.adapter import Tools
from fastmm.patches.online.rows import LoadedRow, Messages, RowLoader
from fastmm.patches.online.token_ids import PromptIds, ids_for_trl, prompt_of
from fastmm.prompts.builder import PromptBuilder
from fastmm.prompts.image_parts import as_seen
from fastmm.prompts.image_sizing import has_image_bounds
from fastmm.prompts.prompt import Continuation, Prompt

RowImages = Sequence[Image] | None
Images = Sequence[RowImages] | None  # as TRL holds them
Result = TypeVar("Result")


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
    """Some releases render a whole conversation again after a tool call. Its tokens tell which prompt it began with."""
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

    handles = map(prompt_of, prompt_ids)
    return _once_per_group(find, zip(prompt_ids, handles, images or [None] * len(prompt_ids), strict=True))


def for_scoring(
    builder: PromptBuilder,
    conversations: Sequence[Messages],
    prompt_ids: Sequence[list[int]],
    completion_ids: Sequence[list[int]],
    images: Images,
) -> list[Continuation]:
    """The very prompts that were sampled from, each with its completion and the images that tools returned in that."""

    def find(ids: list[int], prompt: Prompt | None, media: list[Part]) -> Prompt:
        if prompt is None:
            return builder.adopt(ids, media)
        return Continuation(prompt, ids[len(prompt) :]).whole  # which is the prompt, unless a subclass has added to it

    handles = map(prompt_of, prompt_ids)
    found = _once_per_group(find, zip(prompt_ids, handles, map(messages.media_parts, conversations), strict=True))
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


def images_to_log(rows: Iterable[Sequence[Prompt]]) -> Images:
    """A list for each row. TRL gathers them only if there are some, so all processes must agree, or they hang."""
    lists = [[picture for segment in row for picture in _pictures(segment)] for row in rows]
    if any(gather_object([any(lists)])):
        return lists
    return None


def as_texts(loader: RowLoader, rows: Sequence[LoadedRow]) -> list[str]:
    """For releases that render the prompts first: in full for vLLM, and otherwise only for the logs."""
    texts = []
    for row in rows:
        assert row.prompt is not None  # those releases have no environments
        texts.append(loader.trl.tokenizer.decode(ids_for_trl(row.prompt), skip_special_tokens=not loader.trl.uses_vllm))
    return texts


def gather_for_logs(gather: Callable[[Any], Any], entries: object) -> object:
    """TRL's tables know only images, and cannot store a video or a sound. These are logged by name."""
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


def _same_messages(left: Messages, right: Messages) -> bool:
    """Text counts the same, whether it is a message's whole content or its one part."""
    if isinstance(left, str) or isinstance(right, str):
        return same(left, right)
    return same(messages.with_parts(left), messages.with_parts(right))


def _pictures(prompt: Prompt) -> list[Image]:
    return [part.medium for part in prompt.parts if part["type"] == "image"]


def _added_images(prompt: Prompt, images: RowImages) -> Sequence[Image]:
    """TRL appends the images that tools return to the prompt's own."""
    return (images or ())[len(_pictures(prompt)) :]


def _once_per_group(function: Callable[..., Result], calls: Iterable[tuple[object, ...]]) -> list[Result]:
    """Call `function` with each tuple of arguments. The equal rows of a group all get the very same result."""
    results: list[Result] = []
    previous = None
    for arguments in calls:
        if same(arguments, previous):
            results.append(results[-1])
        else:
            results.append(function(*arguments))
        previous = arguments
    return results
