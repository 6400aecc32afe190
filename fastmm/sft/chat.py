"""Sets up a chat template, and converts conversations from the ShareGPT layout."""

import json
from collections.abc import Mapping
from typing import Any

from fastmm.data.layouts import as_message
from fastmm.data.rows import Rows
from fastmm.errors import RowError
from fastmm.notices import warn_once
from fastmm.prompts.messages import Conversation
from fastmm.prompts.processors import text_message, tokenizer_of
from fastmm.stack import Processor


def get_chat_template(
    tokenizer: Processor,
    chat_template: str | tuple[str, str] | None = None,
    mapping: Mapping[str, str] | None = None,
    map_eos_token: bool = True,
    system_message: str | None = None,
) -> Processor:
    """Return the tokenizer or processor, with the checkpoint's own template, or else the Jinja text that is given.

    `mapping` names the keys and roles of the rows, such as `{"role": "from", "content": "value", "user": "human",
    "assistant": "gpt"}`. `system_message` opens every conversation that has none.
    """
    if isinstance(chat_template, (tuple, list)):
        chat_template, end_token = chat_template
        eos_token = tokenizer_of(tokenizer).eos_token
        if map_eos_token and end_token not in ("eos_token", eos_token):
            raise ValueError(
                f"The end token cannot be renamed. Write {eos_token!r}, not {end_token!r}, in the template."
            )
    if chat_template and ("{{" in chat_template or "{%" in chat_template):
        tokenizer.chat_template = chat_template
    elif not isinstance(tokenizer.chat_template, str):
        raise ValueError(
            f"This checkpoint has no chat template, and fastmm keeps none by name ({chat_template!r}). Load the "
            "instruct checkpoint, or pass the Jinja text: chat_template=instruct_tokenizer.chat_template."
        )
    elif chat_template:
        warn_once(f"chat_template={chat_template!r} is not looked up: the checkpoint's own template is used.")
    if system_message:
        tokenizer.chat_template = _system_prelude(tokenizer, system_message) + tokenizer.chat_template
    if mapping:
        tokenizer.chat_template = _renaming_prelude(mapping) + tokenizer.chat_template
    return tokenizer


def _system_prelude(processor: Processor, text: str) -> str:
    """Return Jinja that puts a system turn before `messages`, unless they begin with one."""
    opening = json.dumps([text_message(processor, "system", text)], ensure_ascii=False)
    return "{%- set messages = messages if messages[0]['role'] == 'system' else " + opening + " + messages -%}"


def _renaming_prelude(mapping: Mapping[str, str]) -> str:
    """Return Jinja that gives `messages` the usual keys and roles, and leaves a turn that has them as it is."""
    role = json.dumps(mapping.get("role", "role"))
    content = json.dumps(mapping.get("content", "content"))
    roles = json.dumps({mapping.get("user", "user"): "user", mapping.get("assistant", "assistant"): "assistant"})
    turn = "{'role': " + f"{roles}.get(turn[{role}], turn[{role}]), 'content': turn[{content}]" + " }"
    turn += f" if {role} in turn and {content} in turn else turn"
    return (
        "{%- set renamed = namespace(turns=[]) -%}{%- for turn in messages -%}"
        "{%- set renamed.turns = renamed.turns + [" + turn + "] -%}"
        "{%- endfor -%}{%- set messages = renamed.turns -%}"
    )


def standardize_data_formats(dataset: Rows, tokenizer: Processor | None = None, *, num_proc: int | None = None) -> Rows:
    """Give each turn in the `conversations` column a `role` and a `content`. Without that column, nothing changes."""
    if isinstance(dataset, dict):
        splits = {name: standardize_data_formats(rows, num_proc=num_proc) for name, rows in dataset.items()}
        return type(dataset)(splits)
    if "conversations" not in next(iter(dataset), ()):
        return dataset
    if isinstance(dataset, (list, tuple)):
        return [{**row, "conversations": _messages(row, number)} for number, row in enumerate(dataset)]
    options = {"num_proc": num_proc} if num_proc else {}
    # The turns go to a new column, because under its old type this one would keep the old keys.
    mapped = dataset.map(lambda row, number: {"_turns": _messages(row, number)}, with_indices=True, **options)
    return mapped.remove_columns("conversations").rename_column("_turns", "conversations")


def _messages(row: Mapping[str, Any], number: int) -> Conversation:
    try:
        return list(map(as_message, row["conversations"]))
    except RowError as error:
        raise RowError(f"Row {number}: {error}") from None
