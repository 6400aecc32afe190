"""From a conversation to a `Prompt`, through the model's own processor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fastmm.prompts.images import load_image
from fastmm.prompts.messages import Conversation, Part, RowError, media_parts, text_only, with_parts
from fastmm.prompts.prompt import Prompt

_NOT_INPUTS = ("input_ids", "attention_mask", "labels")


@dataclass(frozen=True)
class Encoder:
    processor: Any  # or a tokenizer
    placeholder_ids: Mapping[str, int] = field(default_factory=dict)

    def encode(self, prompt: Conversation | str, **template_options: Any) -> Prompt:
        """Process one prompt. A string is taken as it is, without the chat template."""
        if isinstance(prompt, str):
            return self.encode_text(prompt, [])
        if not hasattr(self.processor, "tokenizer"):
            messages = text_only(prompt)
        else:
            messages = [{**message, "content": _decoded(message["content"])} for message in with_parts(prompt)]
        # Rendering to text and tokenizing that would give Gemma a second BOS, and shift its token_type_ids.
        features = self.processor.apply_chat_template(
            messages,
            **{"add_generation_prompt": not template_options.get("continue_final_message"), **template_options},
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        return self._prompt(features, media_parts(messages))

    def encode_text(self, text: str, parts: Sequence[Part]) -> Prompt:
        """Process a prompt that is already rendered, with the media that its placeholders stand for."""
        bos = getattr(self.processor, "tokenizer", self.processor).bos_token
        options: dict[str, Any] = {"add_special_tokens": False} if bos and text.startswith(bos) else {}
        if parts:
            options["images"] = [[part["image"] for part in _decoded(parts)]]
        return self._prompt(self.processor(text=[text], return_tensors="pt", **options), parts)

    def adopt(self, ids: Sequence[int], parts: Sequence[Part]) -> Prompt:
        """A prompt from tokens that someone else made, and the media that they stand for."""
        tokens = torch.tensor(ids)
        if not parts:
            return Prompt(tokens)
        alone = self.encode([{"role": "user", "content": list(parts)}])
        for kind, token in self.placeholder_ids.items():
            found, needed = int((tokens == token).sum()), int((alone.ids == token).sum())
            if found != needed:
                raise RowError(
                    f"The token ids hold {found} {kind} tokens, but the row's media need {needed}. "
                    "Make them with processing_class.apply_chat_template(prompt, tokenize=True), and do not cut them."
                )
        marks = {}
        for name, mark in alone.marks.items():
            if mark.ndim > 1:
                raise RowError(
                    f"`{name}` cannot be rebuilt for token ids from a tool or a rollout_func with this model."
                )
            # A mark says which medium a token belongs to, so it follows from the token's id.
            by_id = alone.completion_marks[name].repeat(int(max(tokens.max(), alone.ids.max())) + 1)
            marks[name] = by_id.index_put((alone.ids,), mark)[tokens]
        return replace(alone, ids=tokens, marks=marks)

    def _prompt(self, features: Mapping[str, Any], parts: Sequence[Part]) -> Prompt:
        ids = features["input_ids"][0]
        if len(ids) == 0:
            raise RowError("The prompt is empty. Give it at least one token.")
        inputs = {name: value for name, value in features.items() if name not in _NOT_INPUTS and value is not None}
        marks = {name: value[0] for name, value in inputs.items() if _is_mark(name, value, ids)}
        media = {name: value for name, value in inputs.items() if name not in marks}
        if (
            parts
            and self.placeholder_ids
            and not torch.isin(ids, ids.new_tensor([*self.placeholder_ids.values()])).any()
        ):
            raise RowError(
                "The row has media, but its tokens hold no placeholder for them, so the model would not see them. "
                "Check that the chat template writes one for each medium in this turn."
            )
        if not hasattr(self.processor, "tokenizer"):
            marks = {}  # a bare tokenizer's token_type_ids are no input of a decoder
        following = {name: self._completion_mark(name, mark) for name, mark in marks.items()}
        return Prompt(ids, media, marks, following, len(parts))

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


def _decoded(parts: Sequence[Part]) -> list[Part]:
    for part in parts:
        if part["type"] in ("video", "audio"):
            raise RowError(f"The row holds {part['type']}, and fastmm trains on images and text only. Remove it.")
    return [{**part, "image": load_image(part["image"])} if part["type"] == "image" else part for part in parts]
