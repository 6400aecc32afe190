"""The seams at which TRL would run the processor."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from accelerate.utils import gather_object

from fastmm.engine.generation.sampler import Completion
from fastmm.media.sources import describe
from fastmm.modalities import MEDIA
from fastmm.patches.grpo.rows import Intake
from fastmm.patches.grpo.microbatches import PROMPTS
from fastmm.patches.grpo.token_ids import PromptIds
from fastmm.prompts import messages
from fastmm.prompts.messages import Part
from fastmm.prompts.prompt import Prompt

Images = Sequence[Sequence[Any] | None] | None  # as TRL holds them: a list for each row
Result = TypeVar("Result")


def tokenize(trainer: Any, prompts: Sequence[Any]) -> tuple[list[PromptIds], Images, dict[str, Any]]:
    """Each row's ids and images. The empty dict is where TRL would hold the batch's media tensors."""
    intake: Intake = trainer.fastmm.intake
    if trainer.environment_factories is None:
        tools = [trainer.tools] * len(prompts)
    else:
        tools = [trainer._env_tools[name] for name in trainer._batch_environments]
    taken = intake.taken if len(intake.taken) == len(prompts) else [None] * len(prompts)

    def encode(prompt: Any, parts: Sequence[Part], tools: Any, taken: Any) -> Prompt:
        """The intake has already done this, unless an environment or a subclass has changed the prompt since."""
        if taken and taken.prompt and messages.same(_comparable(prompt), _comparable(taken.row["prompt"])):
            return taken.prompt
        return intake.encode(prompt, tools)

    encoded = _once_per_run(encode, zip(prompts, map(messages.media_parts, prompts), tools, taken, strict=True))
    return [PromptIds(prompt.ids.tolist(), prompt) for prompt in encoded], _images(encoded), {}


def prompts_for_sampling(trainer: Any, ids: Sequence[list[int]], images: Images) -> list[Prompt]:
    """The handles on `ids`. After a tool call there are more tokens, and perhaps more images."""

    def find(ids: list[int], handle: Prompt | None, images: Sequence[Any] | None) -> Prompt:
        added = _added_images(handle, images)
        if handle is None or added:
            return trainer.fastmm.intake.encoder.adopt(ids, [*(handle.parts if handle else ()), *added])
        return handle if len(ids) == len(handle) else handle.continued(ids[len(handle) :])

    return _once_per_run(find, zip(ids, _handles(ids), images or [None] * len(ids), strict=True))


def for_scoring(
    trainer: Any,
    prompts: Sequence[Any],
    ids: Sequence[list[int]],
    completions: Sequence[list[int]],
    logprobs: Any,
    images: Images,
) -> tuple[dict[str, list[Prompt]], Images]:
    """The very prompts that were sampled from, in place of TRL's second pass of the processor; and images to log."""
    encoder = trainer.fastmm.intake.encoder

    def find(ids: list[int], handle: Prompt | None, parts: Sequence[Part]) -> Prompt:
        return encoder.adopt(ids, parts) if handle is None else handle  # a rollout_func makes its own ids

    found = _once_per_run(find, zip(ids, _handles(ids), map(messages.media_parts, prompts), strict=True))
    for row, seen in enumerate(images or ()):
        if added := _added_images(found[row], seen):
            whole = encoder.adopt([*ids[row], *completions[row]], [*found[row].parts, *added])
            found[row] = replace(whole, ids=found[row].ids, media_in_completion=True)
    trainer.fastmm.watch.prompts = found
    trainer.fastmm.watch.sampled(
        found, list(map(Completion, completions, logprobs or ()))
    )  # vLLM's or a rollout_func's
    # TRL gathers the images only if there are some, so every process must agree on that, or they hang.
    images = images or _images(found) or [None] * len(found)
    return {PROMPTS: found}, images if any(gather_object([any(images)])) else None


def for_logs(trainer: Any, redact: Callable[[Any], Any], entries: Any) -> Any:
    """TRL's tables know only images, and cannot store a video or a sound. These are logged by name."""

    def named(entry: Any) -> Any:
        if isinstance(entry, list):
            return [named(item) for item in entry]
        if isinstance(entry, dict) and entry.get("type") in MEDIA[1:]:
            return {"type": entry["type"], entry["type"]: describe(entry.get(entry["type"]))}
        return (
            {**entry, "content": named(entry["content"])} if isinstance(entry, dict) and "content" in entry else entry
        )

    return redact(named(entries))


def _comparable(prompt: Any) -> Any:
    return prompt if isinstance(prompt, str) else messages.with_parts(prompt)


def _handles(ids: Sequence[list[int]]) -> list[Prompt | None]:
    return [getattr(row, "prompt", None) for row in ids]


def _pictures(prompt: Prompt | None) -> list[Any]:
    return [part.medium for part in (prompt.parts if prompt else ()) if part["type"] == "image"]


def _images(prompts: Sequence[Prompt]) -> Images:
    """For TRL's logs and for vLLM."""
    images = [_pictures(prompt) or None for prompt in prompts]
    return images if any(images) else None


def _added_images(prompt: Prompt | None, images: Sequence[Any] | None) -> list[Part]:
    """TRL appends the images that tools return to the prompt's own."""
    return [{"type": "image", "image": image} for image in (images or ())[len(_pictures(prompt)) :]]


def _once_per_run(function: Callable[..., Result], arguments: Iterable[tuple[Any, ...]]) -> list[Result]:
    """`function(*a)` for each `a`. TRL repeats a row for its group, and an equal `a` gets the very same result."""
    results: list[Result] = []
    previous = None
    for current in arguments:
        results.append(results[-1] if messages.same(current, previous) else function(*current))
        previous = current
    return results
