"""The seams between TRL's rows and fastmm's prompts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from fastmm.notices import notice
from fastmm.patches.handles import PromptIds, RenderedPrompt
from fastmm.patches.order import PROMPTS
from fastmm.prompts import messages
from fastmm.prompts.encoder import Encoder
from fastmm.prompts.images import load_image
from fastmm.prompts.messages import Conversation, Part, RowError
from fastmm.prompts.prompt import Prompt

Images = Sequence[Sequence[Any] | None] | None  # as TRL holds them: a list for each row
Result = TypeVar("Result")


def place_media(trainer: Any, rows: Sequence[Mapping[str, Any]], prompts: Sequence[Any]) -> list[Any]:
    """Each row's prompt with its media in place, as reward functions will see it."""
    trainer.fastmm.refresh_towers()
    columns = [messages.column_media(row) for row in rows]
    if not any(columns) and not any(map(messages.media_parts, prompts)):
        return list(prompts)
    if trainer.args.use_vision is False:
        notice("use_vision=False: the dataset holds media, and training uses its text alone.")
        return [prompt if isinstance(prompt, str) else messages.text_only(prompt) for prompt in prompts]
    if not hasattr(trainer.processing_class, "tokenizer"):
        raise RowError(
            f"The dataset holds media, but processing_class is a {type(trainer.processing_class).__name__}, which "
            "reads only text. Pass the model's processor, or set use_vision=False to train on the text alone."
        )
    return [_placed(prompt, media) for prompt, media in zip(prompts, columns, strict=True)]


def tokenize(trainer: Any, prompts: Sequence[Any]) -> tuple[list[PromptIds], Images, dict[str, Any]]:
    """Process each distinct prompt once. The empty dict is where TRL would hold the batch's media tensors."""
    encoder: Encoder = trainer.fastmm.encoder
    if trainer.environment_factories is None:
        tools = [trainer.tools] * len(prompts)
    else:
        tools = [trainer._env_tools[name] for name in trainer._batch_environments]

    def encode(prompt: Any, parts: Sequence[Part], tools: Any) -> Prompt:
        if isinstance(prompt, str):
            return encoder.encode_text(str(prompt), parts)
        options = {"tools": tools or None, "chat_template": trainer.chat_template, **trainer.chat_template_kwargs}
        return encoder.encode(prompt, **options)

    parts = [_parts(prompt) for prompt in prompts]
    encoded = _once_per_run(encode, zip(prompts, parts, tools, strict=True))
    limit = getattr(trainer.model, "max_seq_length", None)
    if limit and max(map(len, encoded)) + (trainer.max_completion_length or 0) > limit:
        notice(f"A prompt and its completion can exceed max_seq_length={limit}. Nothing is cut; it takes more memory.")
    return [PromptIds(prompt.ids.tolist(), prompt) for prompt in encoded], _images(parts), {}


def prompts_for_sampling(trainer: Any, ids: Sequence[list[int]], images: Images) -> list[Prompt]:
    """The handles on `ids`. After a tool call there are more tokens, and perhaps more images."""

    def find(ids: list[int], handle: Prompt | None, parts: Sequence[Part]) -> Prompt:
        if handle is None or len(parts) > handle.media_count:
            return trainer.fastmm.encoder.adopt(ids, parts)
        return handle if len(ids) == len(handle) else handle.continued(ids[len(handle) :])

    handles = [getattr(row, "prompt", None) for row in ids]
    return _once_per_run(find, zip(ids, handles, _image_parts(images, len(ids)), strict=True))


def for_scoring(
    trainer: Any, prompts: Sequence[Any], ids: Sequence[list[int]], completions: Sequence[list[int]], images: Images
) -> tuple[dict[str, list[Prompt]], Images]:
    """The very prompts that were sampled from, in place of TRL's second pass of the processor; and images to log."""
    encoder: Encoder = trainer.fastmm.encoder
    parts = [_parts(prompt) for prompt in prompts]

    def find(ids: list[int], handle: Prompt | None, parts: Sequence[Part]) -> Prompt:
        return encoder.adopt(ids, parts) if handle is None else handle  # a rollout_func makes its own ids

    found = _once_per_run(find, zip(ids, (getattr(row, "prompt", None) for row in ids), parts, strict=True))
    for row, seen in enumerate(_image_parts(images, len(ids))):
        if len(seen) > found[row].media_count:  # a tool returned images
            whole = encoder.adopt([*ids[row], *completions[row]], seen)
            found[row] = replace(whole, ids=found[row].ids, media_in_completion=True)
    return {PROMPTS: found}, images or _images(parts)


def _placed(prompt: Conversation | str, columns: Mapping[str, list[Any]]) -> Conversation | str:
    if not isinstance(prompt, str):
        return messages.place_media(prompt, columns)
    rendered = RenderedPrompt(prompt)
    rendered.parts = [{"type": kind, kind: source} for kind, sources in columns.items() for source in sources]
    return rendered


def _parts(prompt: Conversation | str) -> Sequence[Part]:
    return prompt.parts if isinstance(prompt, RenderedPrompt) else messages.media_parts(prompt)


def _images(parts: Sequence[Sequence[Part]]) -> Images:
    """Each row's pictures, for TRL's logs and for vLLM."""

    def load(parts: Sequence[Part]) -> list[Any] | None:
        return [load_image(part["image"]) for part in parts if part["type"] == "image"] or None

    images = _once_per_run(load, zip(parts))
    return images if any(images) else None


def _image_parts(images: Images, rows: int) -> list[list[Part]]:
    return [[{"type": "image", "image": image} for image in row or ()] for row in images or [None] * rows]


def _once_per_run(function: Callable[..., Result], arguments: Iterable[tuple[Any, ...]]) -> list[Result]:
    """`function(*a)` for each `a`. TRL repeats a row for its group, and an equal `a` gets the very same result."""
    results: list[Result] = []
    previous = None
    for current in arguments:
        results.append(results[-1] if messages.same(current, previous) else function(*current))
        previous = current
    return results
