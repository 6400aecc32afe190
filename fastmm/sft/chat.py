"""Chat templates, and conversations in the ShareGPT layout."""

import json
from collections.abc import Mapping
from typing import Any

from fastmm.data.layouts import as_message
from fastmm.errors import RowError
from fastmm.notices import warn_once


def get_chat_template(
    tokenizer: Any,
    chat_template: str | tuple[str, str] | None = None,
    mapping: Mapping[str, str] | None = None,
    map_eos_token: bool = True,
    system_message: str | None = None,
) -> Any:
    """Return the tokenizer or processor, with the checkpoint's own template, or else the Jinja text that is given.

    `mapping` names the keys and roles of the rows, such as `{"role": "from", "content": "value", "user": "human",
    "assistant": "gpt"}`. `system_message` opens every conversation that has none.
    """
    if isinstance(chat_template, (tuple, list)):
        chat_template, end = chat_template
        inner = getattr(tokenizer, "tokenizer", tokenizer)
        if map_eos_token and end not in ("eos_token", inner.eos_token):
            raise ValueError(
                f"The end token cannot be renamed. Write {inner.eos_token!r}, not {end!r}, in the template."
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
    content: Any = [{"type": "text", "text": system_message}] if hasattr(tokenizer, "tokenizer") else system_message
    if system_message:
        opening = json.dumps([{"role": "system", "content": content}], ensure_ascii=False)
        prelude = "{%- set messages = messages if messages[0]['role'] == 'system' else " + opening + " + messages -%}"
        tokenizer.chat_template = prelude + tokenizer.chat_template
    if mapping:
        tokenizer.chat_template = _renaming(mapping) + tokenizer.chat_template
    return tokenizer


def _renaming(mapping: Mapping[str, str]) -> str:
    """Jinja that gives `messages` the usual keys and roles, and leaves a turn that has them as it is."""
    role, content = (json.dumps(mapping.get(key, key)) for key in ("role", "content"))
    roles = json.dumps({mapping.get(name, name): name for name in ("user", "assistant")})
    turn = "{'role': " + f"{roles}.get(turn[{role}], turn[{role}]), 'content': turn[{content}]" + " }"
    turn += f" if {role} in turn and {content} in turn else turn"
    return (
        "{%- set renamed = namespace(turns=[]) -%}{%- for turn in messages -%}"
        "{%- set renamed.turns = renamed.turns + [" + turn + "] -%}"
        "{%- endfor -%}{%- set messages = renamed.turns -%}"
    )


def standardize_data_formats(dataset: Any, tokenizer: Any = None, *, num_proc: int | None = None) -> Any:
    """Give each turn in the `conversations` column a `role` and a `content`. Without that column, nothing changes."""

    def standard(row: Mapping[str, Any], number: int) -> dict[str, Any]:
        try:
            return {**row, "conversations": [as_message(turn) for turn in row["conversations"]]}
        except RowError as error:
            raise RowError(f"Row {number}: {error}") from None

    if isinstance(dataset, dict):
        return type(dataset)(
            {name: standardize_data_formats(rows, num_proc=num_proc) for name, rows in dataset.items()}
        )
    if "conversations" not in next(iter(dataset), ()):
        return dataset
    if isinstance(dataset, (list, tuple)):
        return [standard(row, number) for number, row in enumerate(dataset)]
    options = {"num_proc": num_proc} if num_proc else {}
    # Under its old type, the column would keep the old keys.
    renamed = dataset.map(lambda row, number: {"_turns": standard(row, number)["conversations"]}, True, **options)
    return renamed.remove_columns("conversations").rename_column("_turns", "conversations")
