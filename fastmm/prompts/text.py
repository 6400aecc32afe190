"""Refuses text that would exhaust the tokenizer, or that the model would take for a medium or a turn."""

from collections.abc import Iterator, Mapping, Sequence

from jinja2 import TemplateError
from transformers import PretrainedConfig

from fastmm.errors import RowError
from fastmm.modalities import MEDIA
from fastmm.prompts.messages import Conversation
from fastmm.prompts.processors import render, text_message
from fastmm.stack import Processor, tokenizer_of

MAX_CHARACTERS = 1_000_000  # about 250,000 tokens. A tokenizer takes some hundred bytes for each character.

_OF_THINKING = ("<think>", "</think>", "<|channel>", "<channel|>")  # which instructions and answers may spell
_OPENERS = ("vision_start", "image_start", "video_start", "audio_start", "boi", "boa")


def check_text(prompt: Conversation | str) -> None:
    """Raise a `RowError` for text that no tokenizer should be given. A conversation must have its parts."""
    texts = list(_texts(prompt))
    length = sum(map(len, texts))
    if length > MAX_CHARACTERS:
        raise RowError(
            f"The prompt has {length:,} characters, and the limit is {MAX_CHARACTERS:,}. Shorten it. If it holds an "
            "encoded file, move that to a media column."
        )
    for text in texts:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RowError(
                f"The prompt holds half of a character, at {_around(text, error.start)}. Remove or complete it."
            ) from None


def media_tokens(config: PretrainedConfig, processor: Processor) -> tuple[str, ...]:
    """Return the tokens that stand for a medium or open one. A text model's tokenizer may have them too."""
    tokenizer = tokenizer_of(processor)
    added = getattr(tokenizer, "added_tokens_decoder", {})
    ids = [getattr(config, f"{name}_token_id", None) for name in (*MEDIA, *_OPENERS)]
    ids += [getattr(tokenizer, f"{kind}_token_id", None) for kind in MEDIA]
    return tuple(dict.fromkeys(str(added[token]) for token in ids if token in added))


def check_spells_no_token(prompt: Conversation | str, tokens: Sequence[str], expected: str = "") -> None:
    """Raise a `RowError` if the text has a media token more often than `expected`, which is what its media need."""
    for text in _texts(prompt):
        for token in tokens:
            if text.count(token) > expected.count(token):
                raise RowError(
                    f"The text spells {token}, at {_around(text, text.rindex(token))}. The model would take that "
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
    return tuple(token for token in special if token.strip() and token in written and token not in _OF_THINKING)


def check_opens_no_turn(messages: Conversation, tokens: Sequence[str]) -> None:
    """Raise a `RowError` if a turn's text spells a control token. An assistant's may end with one."""
    for message in messages:
        for text in _texts(message):
            for token in tokens:
                inside = text.rstrip().removesuffix(token) if message.get("role") == "assistant" else text
                if token in inside:
                    raise RowError(
                        f"The text of the {message.get('role')}'s turn spells {token}, at "
                        f"{_around(text, text.index(token))}. The model would take that control token for the edge of "
                        f"a turn. Remove it, or spell it otherwise, as in {token[0]} {token[1:]}."
                    )


def _texts(value: object) -> Iterator[str]:
    """Yield every string that a chat template may write. Text parts in a row come as one, as they are written."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping) and value.get("type") not in MEDIA:
        for item in value.values():
            yield from _texts(item)
    elif isinstance(value, (list, tuple)):
        run = []
        for item in value:
            if isinstance(item, Mapping) and item.get("type") == "text" and isinstance(item.get("text"), str):
                run.append(item["text"])
                continue
            yield "".join(run)
            run = []
            yield from _texts(item)
        yield "".join(run)


def _around(text: str, position: int) -> str:
    return ascii(text[max(0, position - 20) : position + 30])
