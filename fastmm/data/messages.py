"""Conversations: lists of messages, in which a medium is a part such as `{"type": "image", "image": source}`."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fastmm.data.columns import MEDIA_KEYS, column_media
from fastmm.data.parts import Part, media_part, normal_part, with_options, without_none
from fastmm.media import MEDIA
from fastmm.media.sources import Source
from fastmm.utils.errors import RowError

Row = dict[str, Any]  # a prompt, its media columns, and any columns for the reward functions
Message = dict[str, Any]  # a `role` and a `content`, which is a string or a list of parts
Conversation = list[Message]

# Turn markers of chat templates: ChatML and the like, Gemma, Mistral, DeepSeek, GLM, LLaVA and SmolVLM.
_RENDERED = re.compile(
    r"<\|\w+\|>|<start_of_turn>|<\|turn>|\[INST\]|<\N{FULLWIDTH VERTICAL LINE}|\[gMASK\]|\bUSER: |<end_of_utterance>"
)

MAX_CHARACTERS = 1_000_000  # about 250,000 tokens. A tokenizer needs hundreds of bytes for each character.


class RenderedPrompt(str):
    """A prompt string, and the media from its row's columns."""

    parts: Sequence[Part] = ()

    @classmethod
    def of(cls, text: str, parts: Sequence[Part]) -> "RenderedPrompt":
        prompt = cls(text)
        prompt.parts = parts
        return prompt


def is_rendered(text: str) -> bool:
    """Return whether a chat template has made this text."""
    return _RENDERED.search(text) is not None


def is_message(value: object) -> bool:
    return isinstance(value, Mapping) and "role" in value


def check_conversation(prompt: object, row: Mapping[str, object]) -> None:
    """Raise a `RowError` unless `prompt`, which comes from `row`, is a list of messages."""
    if not isinstance(prompt, (list, tuple)) or not prompt or not all(map(is_message, prompt)):
        raise RowError(
            f"`prompt` must be a string or a list of messages with a `role`, but is {prompt!r:.80}. The row's columns "
            f"are {list(row)}. fastmm.load_data converts other layouts."
        )


def with_parts(conversation: Conversation) -> Conversation:
    """Return a copy in which each content is a list of parts, each source is under its kind, and nothing is None."""
    messages = []
    for message in conversation:
        message = without_none(message)
        own_media = {}
        if message.get("role") == "user":  # Ollama's layout has `images` in the turn
            own_media = {key: message.pop(key) for key in MEDIA_KEYS if key in message}
            if "content" not in message and not own_media:
                raise RowError(f"A user's turn has no `content`; its keys are {list(message)}. Add it.")
        content = message.get("content", "")
        if not isinstance(content, (list, tuple)):
            content = [content]
        message["content"] = [normal_part(part) for part in content]
        if own_media:
            (message,) = place_media([message], column_media(own_media))
        messages.append(message)
    return messages


def place_media(conversation: Conversation, columns: Mapping[str, list[Source]]) -> Conversation:
    """Put each column's media at the tags or placeholders of their kind, or else before the first user turn's text."""
    messages = with_parts(conversation)
    if columns:
        for message in messages:
            message["content"] = _split_at_tags(message["content"], list(columns))
    leading: list[Part] = []
    for kind in MEDIA:
        sources = columns.get(kind, [])
        empty = [part for part in parts_of(messages) if part["type"] == kind and kind not in part]
        if not empty:
            leading += as_parts(kind, sources)
        elif len(empty) != len(sources):
            raise RowError(
                f"The prompt has {len(empty)} {kind} placeholder(s) or <{kind}> tag(s), but the row has "
                f"{len(sources)} {kind}(s). Give one {kind} for each, or leave them all out."
            )
        else:
            for placeholder, part in zip(empty, as_parts(kind, sources), strict=True):
                placeholder.update(with_options(part, placeholder))
    if leading:
        first = next((message for message in messages if message.get("role") == "user"), None)
        if first is None:
            raise RowError("The row has media, but its prompt has no user turn to put them in. Add one.")
        first["content"] = leading + first["content"]
    return messages


def media_parts(prompt: Conversation | str) -> list[Any]:
    """Return the media parts of a prompt, in order."""
    if isinstance(prompt, str):
        return list(getattr(prompt, "parts", ()))
    return [part for part in parts_of(with_parts(prompt)) if part["type"] in MEDIA]


def replace_media(messages: Conversation, parts: Iterable[Part]) -> Conversation:
    """Return a copy of `with_parts`' result in which `parts` replace the media parts, in order."""
    remaining = iter(parts)
    return [
        {**message, "content": [next(remaining) if part["type"] in MEDIA else part for part in message["content"]]}
        for message in messages
    ]


def ends_in_answer(prompt: Conversation | str) -> bool:
    """Return whether the prompt's last turn is the assistant's."""
    return not isinstance(prompt, str) and prompt[-1]["role"] == "assistant"


def text_only(conversation: Conversation) -> Conversation:
    """Return a copy without media and with each content as one string, as the template of a text model expects."""
    messages = []
    for message, normal in zip(conversation, with_parts(conversation), strict=True):
        if isinstance(message.get("content"), (list, tuple, dict)):
            texts = [part["text"] for part in normal["content"] if part["type"] == "text"]
            message = {**message, "content": "".join(texts)}
        messages.append(message)
    return messages


def as_parts(kind: str, sources: Sequence[Source]) -> list[Part]:
    """Return a part for each source of a column."""
    parts = [media_part(kind, source) for source in sources]
    for part in parts:
        if kind not in part:
            raise RowError(f"A column of {kind} holds {part!r:.80}. Put the file under `path`, `bytes` or `{kind}`.")
    return parts


def _split_at_tags(parts: Sequence[Part], kinds: Sequence[str]) -> list[Part]:
    """Return `parts` with each tag such as `<image>` in their text as an empty part of that kind."""
    tag = re.compile(f"<({'|'.join(kinds)})>")
    result = []
    for part in parts:
        if part["type"] != "text" or not tag.search(part["text"]):
            result.append(part)
            continue
        for index, piece in enumerate(tag.split(part["text"])):  # text and kinds alternate
            if index % 2:
                result.append({"type": piece})
            elif piece:
                result.append({"type": "text", "text": piece})
    return result


def parts_of(messages: Conversation) -> Iterator[Part]:
    """Yield the parts of a conversation that `with_parts` has been through."""
    for message in messages:
        yield from message["content"]


def check_text(prompt: Conversation | str) -> None:
    """Raise a `RowError` for text that is too long to tokenize, or invalid Unicode. Call `with_parts` first."""
    texts = list(texts_of(prompt))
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
                f"The prompt holds half of a character, at {excerpt(text, error.start)}. Remove or complete it."
            ) from None


def texts_of(value: object) -> Iterator[str]:
    """Yield every string that a chat template may write. Adjacent text parts are joined, as a template joins them."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping) and value.get("type") not in MEDIA:
        for item in value.values():
            yield from texts_of(item)
    elif isinstance(value, (list, tuple)):
        run = []
        for item in value:
            if isinstance(item, Mapping) and item.get("type") == "text" and isinstance(item.get("text"), str):
                run.append(item["text"])
                continue
            yield "".join(run)
            run = []
            yield from texts_of(item)
        yield "".join(run)


def excerpt(text: str, position: int) -> str:
    """Return the text around `position`, quoted for an error message."""
    return ascii(text[max(0, position - 20) : position + 30])
