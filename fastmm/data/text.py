"""The strings of a conversation, and the limits that hold for them with any tokenizer."""

from collections.abc import Iterator, Mapping

from fastmm.data.messages import Conversation
from fastmm.utils.errors import RowError
from fastmm.utils.modalities import MEDIA

MAX_CHARACTERS = 1_000_000  # about 250,000 tokens. A tokenizer takes some hundred bytes for each character.


def check_text(prompt: Conversation | str) -> None:
    """Raise a `RowError` for text that no tokenizer should be given. A conversation must have its parts."""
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
    """Yield every string that a chat template may write. Text parts in a row come as one, as they are written."""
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
    return ascii(text[max(0, position - 20) : position + 30])
