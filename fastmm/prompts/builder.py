"""From a conversation to a `Prompt`, through the model's own processor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import PretrainedConfig

from fastmm.errors import RowError
from fastmm.models.structure import context_length, placeholder_ids
from fastmm.prompts import omni
from fastmm.prompts.budget import Budget, fit
from fastmm.prompts.media_loader import Decoded, MediaLoader, MediaSettings
from fastmm.prompts.messages import Conversation, Part, media_parts, text_only
from fastmm.prompts.prompt import Prompt
from fastmm.stack import V5, template_takes_options

_NOT_INPUTS = ("input_ids", "attention_mask", "labels")
_ARGUMENTS = {"image": "images", "video": "videos", "audio": "audio"}


@dataclass(frozen=True)
class PromptBuilder:
    processor: Any  # or a tokenizer
    placeholder_ids: Mapping[str, int] = field(default_factory=dict)
    settings: MediaSettings = field(default_factory=MediaSettings)
    budget: Budget = field(default_factory=Budget)

    @classmethod
    def for_model(
        cls, config: PretrainedConfig, processor: Any, settings: MediaSettings, budget: Budget
    ) -> "PromptBuilder":
        """The builder that GRPO, the SFT collator and `fastmm check` share. The model's context bounds `budget`."""
        return cls(processor, placeholder_ids(config), settings, replace(budget, context=context_length(config)))

    @property
    def media_loader(self) -> MediaLoader:
        return MediaLoader(self.processor, self.settings)

    def encode(self, prompt: Conversation | str, **template_options: Any) -> Prompt:
        """Process one prompt, within the budget. A string is taken as it is, without the chat template."""
        source: Conversation | str
        if isinstance(prompt, str):
            parts, source = self.media_loader.parts(media_parts(prompt)), prompt
        else:
            messages = self.media_loader.conversation(prompt)
            parts, source = list(media_parts(messages)), messages if self.media_loader.kinds else text_only(prompt)

        def with_media(parts: Sequence[Decoded]) -> Prompt:
            try:
                return self._prompt(self._process(source, parts, template_options), parts)
            except RowError:
                raise
            except (ValueError, LookupError, StopIteration, TemplateError) as error:
                raise RowError(
                    f"{type(self.processor).__name__} refuses the prompt ({type(error).__name__}: {error}). Check that "
                    f"its turns suit the chat template, and that its placeholders match its {len(parts)} media."
                ) from error

        return fit(with_media(parts), self.budget, with_media)

    def adopt(self, ids: Sequence[int], parts: Sequence[Part]) -> Prompt:
        """A prompt from tokens that someone else made, and the media that they stand for."""
        tokens = torch.tensor(ids)
        if not parts:
            return Prompt(tokens, tokens={"text": len(ids)})
        alone = replace(self, budget=Budget()).encode([{"role": "user", "content": list(parts)}])
        for kind, token in self.placeholder_ids.items():
            found, needed = int((tokens == token).sum()), int((alone.ids == token).sum())
            if found != needed:
                raise RowError(
                    f"The token ids hold {found} {kind} tokens, but the row's media need {needed}. "
                    "Make them with processing_class.apply_chat_template(prompt, tokenize=True), and do not cut them."
                )
        per_token_inputs = {}
        for name, mark in alone.per_token_inputs.items():
            if mark.ndim > 1:
                raise RowError(f"This model's `{name}` cannot be rebuilt for token ids from a tool or a rollout_func.")
            # A mark says which medium a token belongs to, so it follows from the token's id.
            by_id = alone.per_token_fill[name].repeat(int(max(tokens.max(), alone.ids.max())) + 1)
            per_token_inputs[name] = by_id.index_put((alone.ids,), mark)[tokens]
        return replace(alone, ids=tokens, per_token_inputs=per_token_inputs, tokens=self._count(tokens, alone.parts))

    def _process(self, source: Conversation | str, parts: Sequence[Decoded], template: Mapping[str, Any]) -> Any:
        clips = [part.medium for part in parts if part["type"] == "video"]
        options = {"videos_kwargs": self._video_options(clips)} if clips else {}
        woven = bool(clips) and self.media_loader.hears_video
        if not isinstance(source, str):
            messages = _holding(source, parts)
            template = {"add_generation_prompt": not template.get("continue_final_message"), **template}
            if not woven and (not self.media_loader.kinds or template_takes_options(self.processor)):
                if options:
                    template = {**template, "processor_kwargs": {**template.get("processor_kwargs", {}), **options}}
                # Rendering to text and tokenizing that would give Gemma a second BOS, and shift its token_type_ids.
                return self.processor.apply_chat_template(
                    messages, **template, tokenize=True, return_dict=True, return_tensors="pt"
                )
            source = self.processor.apply_chat_template(messages, **template, tokenize=False)

        direct: dict[str, Any] = {**options, "return_tensors": "pt"}
        bos = getattr(self.processor, "tokenizer", self.processor).bos_token
        if bos and source.startswith(bos):
            direct["add_special_tokens"] = False
        for kind, argument in _ARGUMENTS.items():
            if found := [_raw(part) for part in parts if part["type"] == kind]:
                direct[argument] = found if kind == "audio" else [found]
        if woven:
            return omni.process(self.processor, str(source), parts, direct)
        return self.processor(text=[str(source)], **direct)

    def _video_options(self, clips: Sequence[Any]) -> dict[str, Any]:
        times = {"video_metadata": [clip.metadata() for clip in clips]} if V5 else {"fps": [clip.fps for clip in clips]}
        options: dict[str, Any] = {**times, "do_sample_frames": False}
        frames = self.processor.video_processor
        if hasattr(frames, "merge_size") and any(clip.shrunk for clip in clips):  # Qwen scales small frames up
            size = getattr(self.processor, "videos_kwargs", {}).get("size") or frames.size
            least = (frames.patch_size * frames.merge_size) ** 2
            options["size"] = {"shortest_edge": least, "longest_edge": size["longest_edge"]}
            options |= {} if V5 else {"min_pixels": least}
        return options

    def _prompt(self, features: Mapping[str, Any], parts: Sequence[Decoded]) -> Prompt:
        ids = features["input_ids"][0]
        if len(ids) == 0:
            raise RowError("The prompt is empty. Give it at least one token.")
        inputs = {name: value for name, value in features.items() if name not in _NOT_INPUTS and value is not None}
        if not self.media_loader.kinds:
            inputs = {}  # a bare tokenizer's token_type_ids are no input of a decoder
        per_token_inputs = {name: value[0] for name, value in inputs.items() if _is_mark(name, value, ids)}
        return Prompt(
            ids,
            media={name: value for name, value in inputs.items() if name not in per_token_inputs},
            per_token_inputs=per_token_inputs,
            per_token_fill={name: self._completion_mark(name, mark) for name, mark in per_token_inputs.items()},
            parts=tuple(parts),
            tokens=self._count(ids, parts),
            notes={topic: note for part in parts for topic, note in part.notes.items()},
        )

    def _count(self, ids: Tensor, parts: Sequence[Decoded]) -> dict[str, int]:
        """Tokens by medium. Each medium must have some, and no placeholder may be without its medium."""
        kinds = {part["type"] for part in parts}
        if any(part["type"] == "video" and part.medium.sound for part in parts):
            kinds.add("audio")
        placeholders = dict(self.placeholder_ids)
        if "video" in kinds and "video" not in placeholders and "image" in placeholders:  # SmolVLM
            if "image" in kinds:
                raise RowError("This model cannot take images and video in one prompt. Give them separate rows.")
            placeholders["video"] = placeholders.pop("image")
        counts = {kind: int((ids == token).sum()) for kind, token in placeholders.items()}
        for kind, count in counts.items():
            if kind in kinds and not count:
                raise RowError(
                    f"The row has {kind}, but its tokens hold no placeholder for it, so the model would not get it. "
                    "Give the prompt as a list of messages, with a chat template that writes one in that turn."
                )
            if count and kind not in kinds:
                raise RowError(
                    f"The prompt holds {count} {kind} placeholder token(s), but the row has no {kind}. Add it."
                )
        return {**{kind: count for kind, count in counts.items() if count}, "text": len(ids) - sum(counts.values())}

    def _completion_mark(self, name: str, mark: Tensor) -> Tensor:
        if name == "cross_attention_mask":  # Llama 3.2 Vision: a token sees the images that the one before it saw
            return mark[-1]
        if "PaliGemma" in type(self.processor).__name__:  # 0 marks the prompt, which attends both ways
            return torch.ones_like(mark[-1])
        return torch.zeros_like(mark[-1])


def _is_mark(name: str, value: Any, ids: Tensor) -> bool:
    """Whether `value` has one entry per token. Its shape alone could match by chance."""
    per_token = name.endswith(("type_ids", "cross_attention_mask", "position_mask"))
    return per_token and isinstance(value, Tensor) and value.shape[:2] == (1, len(ids))


def _raw(part: Decoded) -> Any:
    kind = part["type"]
    return part.medium if kind == "image" else part.medium.frames if kind == "video" else part.medium.samples


def _holding(messages: Conversation, parts: Sequence[Decoded]) -> Conversation:
    """`messages` as the processor takes them, with the pixels and samples of `parts` in place of its media."""
    plain = iter({"type": part["type"], part["type"]: _raw(part)} for part in parts)
    return [
        {**message, "content": [next(plain) if isinstance(part, Decoded) else part for part in message["content"]]}
        if isinstance(message.get("content"), list)
        else message
        for message in messages
    ]
