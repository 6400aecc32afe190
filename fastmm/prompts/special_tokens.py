"""Refuses text that contains a special token, which the model would take for a medium or a turn boundary."""

from collections.abc import Sequence

from jinja2 import TemplateError
from transformers import PretrainedConfig

from fastmm.data.messages import Conversation, excerpt, texts_of
from fastmm.media import MEDIA
from fastmm.prompts.processors import render, text_message
from fastmm.utils.errors import RowError
from fastmm.utils.hf_compat import Processor, tokenizer_of

_THINKING_TOKENS = ("<think>", "</think>", "<|channel>", "<channel|>")  # allowed in any text
_OPENERS = ("vision_start", "image_start", "video_start", "audio_start", "boi", "boa")


def media_tokens(config: PretrainedConfig, processor: Processor) -> tuple[str, ...]:
    """Return the tokens that stand for a medium or open one. A text model's tokenizer may have them too."""
    tokenizer = tokenizer_of(processor)
    added = getattr(tokenizer, "added_tokens_decoder", {})
    ids = [getattr(config, f"{name}_token_id", None) for name in (*MEDIA, *_OPENERS)]
    ids += [getattr(tokenizer, f"{kind}_token_id", None) for kind in MEDIA]
    return tuple(dict.fromkeys(str(added[token]) for token in ids if token in added))


def check_spells_no_token(prompt: Conversation | str, tokens: Sequence[str], expected: str = "") -> None:
    """Raise a `RowError` if the text has a media token more often than `expected`, which is what its media need."""
    for text in texts_of(prompt):
        for token in tokens:
            if text.count(token) > expected.count(token):
                raise RowError(
                    f"The text spells {token}, at {excerpt(text, text.rindex(token))}. The model would take that "
                    "placeholder token for a medium, and the row has none for it. Add the medium in its place, or "
                    f"spell it otherwise, as in {token[0]} {token[1:]}."
                )


def control_tokens(processor: Processor) -> tuple[str, ...]:
    """Return the special tokens with which the chat template opens and closes turns."""
    if not getattr(processor, "chat_template", None):
        return ()
    tokenizer = tokenizer_of(processor)
    written = f"{tokenizer.bos_token} {tokenizer.eos_token}"
    for roles in (("user", "assistant", "user"), ("system", "user"), ("user", "assistant", "tool")):
        try:
            turns = [text_message(processor, role, "text") for role in roles]
            written += render(processor, turns, add_generation_prompt=True)
        except (TemplateError, ValueError, TypeError):  # a template need not know every role
            continue
    special = (str(token) for token in getattr(tokenizer, "added_tokens_decoder", {}).values() if token.special)
    return tuple(token for token in special if token.strip() and token in written and token not in _THINKING_TOKENS)


def check_opens_no_turn(messages: Conversation, tokens: Sequence[str]) -> None:
    """Raise a `RowError` if a turn's text spells a control token. An assistant's may end with one."""
    for message in messages:
        for text in texts_of(message):
            for token in tokens:
                inside = text.rstrip().removesuffix(token) if message.get("role") == "assistant" else text
                if token in inside:
                    raise RowError(
                        f"The text of the {message.get('role')}'s turn spells {token}, at "
                        f"{excerpt(text, text.index(token))}. The model would take that control token for the edge of "
                        f"a turn. Remove it, or spell it otherwise, as in {token[0]} {token[1:]}."
                    )
