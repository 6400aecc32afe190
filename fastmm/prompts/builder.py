"""Builds a `Prompt` from a conversation: decode its media, call the processor, and fit the token budget."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import PretrainedConfig

from fastmm.data.messages import Conversation, check_text, media_parts, parts_of, replace_media, text_only, with_parts
from fastmm.data.parts import Part
from fastmm.media import MEDIA
from fastmm.models.structure import context_length, placeholder_ids
from fastmm.prompts.budget import Budget, OverBudget, fit
from fastmm.prompts.decoded import Decoded, clips_of
from fastmm.prompts.image_sizing import sizing_of
from fastmm.prompts.media_loader import MediaLoader
from fastmm.prompts.processors import (
    Features,
    Options,
    media_kinds,
    process_conversation,
    process_text,
    render,
    sanitizes,
)
from fastmm.prompts.prompt import Prompt
from fastmm.prompts.settings import MediaSettings
from fastmm.prompts.special_tokens import check_spells_no_token, media_tokens
from fastmm.utils.errors import RowError
from fastmm.utils.hf_compat import Processor

_NOT_INPUTS = ("input_ids", "attention_mask", "labels")
_FEW_IMAGES = 4  # a row with at most this many is decoded without checking its length on the way
_PER_TOKEN_SUFFIXES = ("type_ids", "cross_attention_mask", "image_attention_mask", "position_mask")


@dataclass(frozen=True)
class PromptBuilder:
    """Turns conversations into prompts for one model. It keeps no state, so threads may share it."""

    processor: Processor
    placeholder_ids: Mapping[str, int] = field(default_factory=dict)  # the token that stands for each kind of medium
    settings: MediaSettings = field(default_factory=MediaSettings)
    budget: Budget = field(default_factory=Budget)
    media_tokens: Sequence[str] = ()  # the placeholders and the tokens that open a medium, which text must not spell

    @classmethod
    def for_model(
        cls, config: PretrainedConfig, processor: Processor, settings: MediaSettings, budget: Budget
    ) -> "PromptBuilder":
        """Return the builder for a model with this config, whose context bounds `budget`."""
        budget = budget.within(context_length(config))
        return cls(processor, placeholder_ids(config), settings, budget, media_tokens(config, processor))

    @property
    def media_loader(self) -> MediaLoader:
        """The loader that decodes media for this processor."""
        return MediaLoader(self.processor, self.settings, self.budget.video_tokens)

    def decode(self, prompt: Conversation | str) -> tuple[Conversation | str, list[Decoded]]:
        """Return the prompt with each content as a list of parts and each medium decoded, and those media."""
        if isinstance(prompt, str):
            return prompt, self._decode_all(media_parts(prompt))
        messages = with_parts(prompt)
        parts = self._decode_all(media_parts(messages))
        return replace_media(messages, parts), parts

    def encode(self, prompt: Conversation | str, **template_options: object) -> Prompt:
        """Process one prompt, within the budget. A string is taken as it is, without the chat template."""
        source, parts = self.decode(prompt)
        self._check(source, parts, template_options)
        if not isinstance(prompt, str) and not media_kinds(self.processor):
            source = text_only(prompt)

        def build(parts: Sequence[Decoded]) -> Prompt:
            return self._prompt(self._process(source, parts, template_options), parts)

        try:
            return fit(build(parts), self.budget, build)
        except OverBudget as error:
            error.messages = prompt
            raise
        finally:
            for part in parts:
                part.release()

    def adopt(self, ids: Sequence[int], parts: Sequence[Part]) -> Prompt:
        """Build a prompt from tokens that a tool or a `rollout_func` made, and the media that they stand for."""
        tokens = torch.tensor(ids)
        if not parts:
            return Prompt(tokens, tokens={"text": len(ids)})
        media_alone = replace(self, budget=Budget()).encode([{"role": "user", "content": list(parts)}])
        for kind, token in self.placeholder_ids.items():
            found = int((tokens == token).sum())
            needed = int((media_alone.ids == token).sum())
            if found != needed:
                raise RowError(
                    f"The token ids hold {found} {kind} tokens, but the row's media need {needed}. "
                    "If a tool returned them, the chat template must write their placeholders in a tool's turn. A "
                    "rollout_func must return all of processing_class.apply_chat_template(prompt, tokenize=True)."
                )
        per_token_inputs = {}
        id_count = int(max(tokens.max(), media_alone.ids.max())) + 1
        for name, values in media_alone.per_token_inputs.items():
            if values.ndim > 1:
                raise RowError(f"This model's `{name}` cannot be rebuilt for token ids from a tool or a rollout_func.")
            # A per-token input says which medium a token belongs to, so it follows from the token's id.
            by_id = media_alone.per_token_fill[name].repeat(id_count)
            per_token_inputs[name] = by_id.index_put((media_alone.ids,), values)[tokens]
        counts = self._count_tokens(tokens, media_alone.parts)
        return replace(media_alone, ids=tokens, per_token_inputs=per_token_inputs, tokens=counts)

    def _decode_all(self, parts: Sequence[Part]) -> list[Decoded]:
        """Decode the parts in order. Raise a `RowError` early if a row's first images already exceed the budget.

        To find out, the images so far are processed whenever their area times the last measured tokens per pixel
        exceeds the limit. That keeps a row with hundreds of images from filling memory.
        """
        loader, limit = self.media_loader, self.budget.limit
        total = sum(part["type"] == "image" and not isinstance(part, Decoded) for part in parts)
        decoded: list[Decoded] = []
        images: list[Decoded] = []
        area, tokens_per_pixel = 0, math.inf
        for part in parts:
            decoded.append(loader.decode(part))
            if part["type"] != "image" or total <= _FEW_IMAGES or 2 * len(images) >= total or limit == math.inf:
                continue
            images.append(decoded[-1])
            area += math.prod(sizing_of(self.processor).seen(images[-1].size))
            if area * tokens_per_pixel > limit and getattr(self.processor, "chat_template", None):
                tokens = self._process([{"role": "user", "content": list(images)}], images, {})["input_ids"].shape[1]
                tokens_per_pixel = tokens / area
                if tokens > limit and len(images) > 1:
                    raise RowError(
                        f"The first {len(images)} of the row's {total} images take {tokens} tokens, but "
                        f"{self.budget.explain(limit)}. Split the row, or lower max_pixels."
                    )
        return decoded

    def _check(self, source: Conversation | str, parts: Sequence[Decoded], template_options: Options) -> None:
        """Refuse text that the model would misread, and parts that the chat template would leave out."""
        check_text(source)
        with self._as_row_errors(parts):
            if isinstance(source, str):
                self._check_rendered(source, parts)
                return
            if not sanitizes(self.processor, template_options):
                check_spells_no_token(source, self.media_tokens)
            for name in {part["type"] for part in parts_of(source)} - {"text", *MEDIA}:
                if not self._template_writes(source, name, template_options):
                    raise RowError(
                        f"The prompt has a part of type {name!r}, which the chat template leaves out. "
                        f"Use one of text, {', '.join(MEDIA)}."
                    )

    def _check_rendered(self, text: str, parts: Sequence[Decoded]) -> None:
        """Raise a `RowError` unless the text has the placeholders that the chat template writes for its media."""
        if not parts:
            check_spells_no_token(text, self.media_tokens)
        elif getattr(self.processor, "chat_template", None):
            placeholders = [{"type": part["type"]} for part in parts]
            expected = render(self.processor, [{"role": "user", "content": placeholders}])
            check_spells_no_token(text, self.media_tokens, expected)
            if any(0 < text.count(token) < expected.count(token) for token in self.media_tokens):
                raise RowError(f"The prompt has too few placeholders for its {len(parts)} media. Give each its own.")

    def _template_writes(self, messages: Conversation, part_type: str, template_options: Options) -> bool:
        """Return whether parts of this type, such as Mistral's `thinking`, make a difference to the text."""
        if not media_kinds(self.processor):
            return False
        without = []
        for message in messages:
            without.append({**message, "content": [part for part in message["content"] if part["type"] != part_type]})
        template = template_options.get("chat_template")
        whole = render(self.processor, messages, chat_template=template)
        return whole != render(self.processor, without, chat_template=template)

    def _process(self, source: Conversation | str, parts: Sequence[Decoded], template_options: Options) -> Features:
        with self._as_row_errors(parts):
            if isinstance(source, str):
                return process_text(self.processor, str(source), parts, {})
            return process_conversation(self.processor, source, parts, template_options)

    @contextmanager
    def _as_row_errors(self, parts: Sequence[Decoded]) -> Iterator[None]:
        """Turn an error of the processor or the chat template into a `RowError`."""
        try:
            yield
        except RowError:
            raise
        except (ValueError, TypeError, LookupError, StopIteration, TemplateError) as error:
            raise RowError(
                f"{type(self.processor).__name__} refuses the prompt ({type(error).__name__}: {error}). Check that "
                f"its turns suit the chat template, and that its placeholders match its {len(parts)} media."
            ) from error

    def _prompt(self, features: Features, parts: Sequence[Decoded]) -> Prompt:
        """Sort the processor's output into the fields of a `Prompt`."""
        ids = features["input_ids"][0]
        if len(ids) == 0:
            raise RowError("The prompt is empty. Give it at least one token.")
        if not media_kinds(self.processor):
            features = {}  # a bare tokenizer's token_type_ids are no input of a decoder

        media, per_token_inputs, per_token_fill = {}, {}, {}
        for name, value in features.items():
            if name in _NOT_INPUTS or value is None:
                continue
            has_token_axis = isinstance(value, Tensor) and value.shape[:2] == (1, len(ids))
            if has_token_axis and name.endswith(_PER_TOKEN_SUFFIXES):  # the shape alone could match by chance
                per_token_inputs[name] = value[0]
                per_token_fill[name] = self._completion_value(name, value[0])
            else:
                media[name] = value
        notes = {topic: note for part in parts for topic, note in part.notes.items()}
        tokens = self._count_tokens(ids, parts)
        wanted_tokens = _before_lowering(tokens, parts)
        return Prompt(ids, media, per_token_inputs, per_token_fill, tuple(parts), tokens, wanted_tokens, notes)

    def _count_tokens(self, ids: Tensor, parts: Sequence[Decoded]) -> dict[str, int]:
        """Count tokens by medium. Each medium must have some, and no placeholder may be without its medium."""
        kinds = {part["type"] for part in parts}
        if any(clip.sound for clip in clips_of(parts)):
            kinds.add("audio")
        placeholders = dict(self.placeholder_ids)
        if "video" in kinds and "image" in placeholders and placeholders.get("video") not in ids.tolist():
            if "image" in kinds and "video" not in placeholders:  # SmolVLM has one `pixel_values` for both
                raise RowError("This model cannot take images and video in one prompt. Give them separate rows.")
            placeholders["video"] = placeholders["image"]  # SmolVLM and GLM write each frame as an image
        kind_of = {token: kind for kind, token in placeholders.items() if kind in kinds}

        counts = {}
        for kind, token in placeholders.items():
            count = int((ids == token).sum())
            if kind in kinds and not count:
                raise RowError(
                    f"The row has {kind}, but its tokens hold no placeholder for it, so the model would not get it. "
                    "Give the prompt as a list of messages, with a chat template that writes one in that turn."
                )
            if count and token not in kind_of:
                raise RowError(
                    f"The prompt holds {count} {kind} placeholder token(s), but the row has no {kind}. Add it."
                )
            if count:
                counts[kind_of[token]] = count
        return {**counts, "text": len(ids) - sum(counts.values())}

    def _completion_value(self, name: str, values: Tensor) -> Tensor:
        """Return the value that the per-token input `name` has for a sampled token."""
        if name.endswith("attention_mask"):  # with cross-attention, a token sees the images that the one before it saw
            return values[-1]
        if "PaliGemma" in type(self.processor).__name__:  # 0 marks the prompt, which attends both ways
            return torch.ones_like(values[-1])
        return torch.zeros_like(values[-1])


def _before_lowering(tokens: Mapping[str, int], parts: Sequence[Decoded]) -> dict[str, int] | None:
    """Return the token counts that the prompt would have without a budget, or None if no video was made smaller."""
    clips = clips_of(parts)
    if "video" not in tokens or not any(clip.tokens_needed for clip in clips):
        return None
    kept = [len(clip.frames) * clip.pixels for clip in clips]
    whole = sum(pixels / clip.share for pixels, clip in zip(kept, clips, strict=True))
    return {**tokens, "video": round(tokens["video"] * whole / sum(kept))}
