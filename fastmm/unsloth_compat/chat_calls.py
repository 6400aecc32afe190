"""Lets a loaded processor or tokenizer be called in the ways that Unsloth's notebooks call it.

Its class is changed in place and the object is only marked, so it copies, pickles and saves as it did. Objects that
fastmm did not load behave as before.
"""

import inspect
from collections.abc import Callable, KeysView, Mapping, Sequence
from functools import partial
from typing import Any

from transformers import BatchEncoding, PreTrainedTokenizerBase, ProcessorMixin

from fastmm.utils.hf_compat import Processor, tokenizer_of
from fastmm.utils.patching import on_demand, patch, put

Method = Callable[..., Any]
Messages = Sequence[Mapping[str, Any]]

_REASON = on_demand(
    "the classes of a loaded processor and tokenizer",
    "Let a processor that fastmm has loaded take messages, as Unsloth's does. Other processors are unaffected.",
)
_MARK = "fastmm_chat_calls"
_MEDIA_ARGUMENTS = {"image": ("images",), "video": ("videos",), "audio": ("audio", "audios")}
# With any of these, a batch is asked for as one padded whole.
_BATCH_OPTIONS = ("return_dict", "return_tensors", "padding", "processor_kwargs")
_SPECIAL_TOKENS = ("pad_token", "pad_token_id", "bos_token", "bos_token_id", "eos_token", "eos_token_id")


def accept_chat_calls(processor: Processor) -> None:
    """Give this processor, and its tokenizer, the behaviours below."""
    tokenizer = tokenizer_of(processor)
    vars(tokenizer)[_MARK] = True
    if isinstance(tokenizer, PreTrainedTokenizerBase):
        _wrap(type(tokenizer), "apply_chat_template", _returning_rows)
    if isinstance(processor, ProcessorMixin):
        _wrap(type(processor), "__call__", _taking_messages)
        _wrap(type(processor), "apply_chat_template", _measuring_rows_alone)
        if not hasattr(type(processor), "__getattr__"):
            put(type(processor), "__getattr__", _REASON, _special_token)


def _special_token(processor: ProcessorMixin, name: str) -> str | int | None:
    """`processor.pad_token` and the like are the tokenizer's."""
    if name in _SPECIAL_TOKENS and hasattr(vars(processor).get("tokenizer"), _MARK):
        return getattr(processor.tokenizer, name)
    raise AttributeError(f"{type(processor).__name__!r} object has no attribute {name!r}")


def _wrap(owner: type, name: str, hook: Method) -> None:
    patch(owner, name, _REASON, partial(_if_marked, hook))


def _if_marked(hook: Method, processor: Processor, method: Method, /, *args: object, **kwargs: object) -> object:
    if _MARK in vars(tokenizer_of(processor)):
        return hook(processor, method, *args, **kwargs)
    return method(*args, **kwargs)


def _taking_messages(processor: ProcessorMixin, call: Method, /, *args: Any, **kwargs: Any) -> object:
    """`processor(image, messages)` applies the chat template first."""
    if not any(_is_conversation(value) or _is_batch(value) for value in (*args, kwargs.get("text"))):
        return call(*args, **kwargs)

    names = list(inspect.signature(call).parameters)
    given = dict(zip(names, args, strict=False), **kwargs)
    text: Any = given.get("text")
    conversations = [text] if _is_conversation(text) else text
    if not _is_batch(conversations):
        raise TypeError(f"{type(processor).__name__} takes {names[0]} first. Give the messages as text=messages.")
    conversations = list(map(_with_parts, conversations))
    _check_media_are_given(conversations, given)
    options = {"tokenize": False, "add_generation_prompt": given.pop("add_generation_prompt", True)}
    given["text"] = [processor.apply_chat_template(messages, **options) for messages in conversations]
    bos = processor.tokenizer.bos_token
    if bos and given["text"][0].startswith(bos):
        given.setdefault("add_special_tokens", False)
    return call(**given)


def _check_media_are_given(conversations: Sequence[Messages], given: Mapping[str, object]) -> None:
    """Refuse a media part whose data is not given. Most processors accept that, and the model then sees nothing."""
    kinds = {part.get("type") for messages in conversations for message in messages for part in message["content"]}
    for kind, names in _MEDIA_ARGUMENTS.items():
        if kind in kinds and all(given.get(name) is None for name in names):
            raise ValueError(
                f"The messages have a part of type {kind!r}, but {names[0]}= is not given. For media that are inside "
                "the messages, use apply_chat_template(messages, tokenize=True, return_dict=True)."
            )


def _measuring_rows_alone(processor: ProcessorMixin, apply: Method, /, *args: Any, **kwargs: Any) -> object:
    """`apply_chat_template(conversations, tokenize=True)` gives each conversation's own ids, without padding."""
    if not _measures_a_batch(args, kwargs):
        return apply(*args, **kwargs)
    rows = []
    for messages in args[0]:
        (ids,) = apply([_with_parts(messages)], *args[1:], **kwargs)
        rows.append(list(map(int, ids)))
    return rows


def _returning_rows(tokenizer: PreTrainedTokenizerBase, apply: Method, /, *args: Any, **kwargs: Any) -> object:
    """The same call on a tokenizer gives a list of ids for each conversation in transformers 4, and a dict in 5."""
    result = apply(*args, **kwargs)
    if _measures_a_batch(args, kwargs) and isinstance(result, BatchEncoding):
        return _IdsOfRows(result)
    return result


def _measures_a_batch(args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    wants_lists = bool(kwargs.get("tokenize")) and not any(map(kwargs.get, _BATCH_OPTIONS))
    return wants_lists and bool(args) and _is_batch(args[0])


class _IdsOfRows(list):
    """Each conversation's ids. It also gives `rows["input_ids"]`, `rows.input_ids` and `**rows`, as the dict does."""

    def __init__(self, encoding: BatchEncoding) -> None:
        super().__init__(encoding["input_ids"])
        vars(self).update(encoding)

    def keys(self) -> KeysView[str]:
        return vars(self).keys()

    def __getitem__(self, index: Any) -> Any:
        return vars(self)[index] if isinstance(index, str) else super().__getitem__(index)

    def __reduce_ex__(self, protocol: object) -> Any:
        return list, (list(self),)


def _is_conversation(value: object) -> bool:
    return isinstance(value, (list, tuple)) and bool(value) and isinstance(value[0], Mapping) and "role" in value[0]


def _is_batch(value: object) -> bool:
    return isinstance(value, (list, tuple)) and bool(value) and _is_conversation(value[0])


def _with_parts(messages: Messages) -> Messages:
    """Write each content as a list of parts, as a processor's template expects, without Arrow's empty fields."""
    converted = []
    for message in messages:
        content = message.get("content") or []
        if isinstance(content, str):
            content = [{"type": "text", "text": content}]
        parts = [{key: value for key, value in part.items() if value is not None} for part in content]
        converted.append({**message, "content": parts})
    return converted
