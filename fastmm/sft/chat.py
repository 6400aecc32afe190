"""Sets up a chat template, and converts conversations from the ShareGPT layout."""

import json
from collections.abc import Mapping, Sequence

from datasets import Dataset

from fastmm.data.layouts import as_message
from fastmm.data.messages import Conversation, Row
from fastmm.data.rows import Rows
from fastmm.prompts.processors import text_message
from fastmm.unsloth_compat.arguments import CHAT_TEMPLATE, drop_unused
from fastmm.utils.errors import RowError
from fastmm.utils.hf_compat import Processor, tokenizer_of
from fastmm.utils.logging import warn_once


def get_chat_template(
    tokenizer: Processor,
    chat_template: str | tuple[str, str] | None = None,
    mapping: Mapping[str, str] | None = None,
    map_eos_token: bool = True,
    system_message: str | None = None,
    patch_saving: bool = True,
    use_zoo_tokenizer_patch: bool | None = None,
) -> Processor:
    """Return the tokenizer or processor, with the checkpoint's own template, or else the Jinja text that is given.

    `mapping` names the keys and roles of the rows, such as `{"role": "from", "content": "value", "user": "human",
    "assistant": "gpt"}`. `system_message` opens every conversation that has none.
    """
    drop_unused({"patch_saving": patch_saving, "use_zoo_tokenizer_patch": use_zoo_tokenizer_patch}, CHAT_TEMPLATE)
    if isinstance(chat_template, (tuple, list)):
        chat_template, end_token = chat_template
        eos_token = tokenizer_of(tokenizer).eos_token
        if map_eos_token and end_token not in ("eos_token", eos_token):
            raise ValueError(
                f"The end token cannot be renamed. Write {eos_token!r}, not {end_token!r}, in the template."
            )
    earlier = tokenizer.chat_template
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
    if tokenizer.chat_template != earlier:  # scripts hand the trainer a processor's own tokenizer too
        tokenizer_of(tokenizer).chat_template = tokenizer.chat_template
    return tokenizer


def remove_special_tokens(tokenizer: Processor, prompt: str) -> str:
    """Return `prompt` without the start token at its beginning, which tokenizing would add a second time."""
    return prompt.removeprefix(tokenizer_of(tokenizer).bos_token or "")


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


def standardize_data_formats(
    dataset: Rows,
    tokenizer: Processor | None = None,
    aliases_for_system: Sequence[str] = ("system",),
    aliases_for_user: Sequence[str] = ("user", "human", "input"),
    aliases_for_assistant: Sequence[str] = ("gpt", "assistant", "output"),
    batch_size: int = 1000,
    num_proc: int | None = None,
) -> Rows:
    """Give each turn in the `conversations` column a `role` and a `content`. Without that column, nothing changes.

    The aliases are further names of each role. `batch_size` rows are written at a time.
    """
    aliases_by_role = {"system": aliases_for_system, "user": aliases_for_user, "assistant": aliases_for_assistant}
    roles = {}
    for role, aliases in aliases_by_role.items():
        roles.update(dict.fromkeys([aliases] if isinstance(aliases, str) else aliases, role))

    def messages(row: Row, number: int) -> Conversation:
        try:
            return [as_message(_with_role(turn, roles)) for turn in row["conversations"]]
        except RowError as error:
            raise RowError(f"Row {number}: {error}") from None

    def standardized(rows: Rows) -> Rows:
        if isinstance(rows, dict):
            return type(rows)({name: standardized(split) for name, split in rows.items()})
        if "conversations" not in next(iter(rows), ()):
            return rows
        if isinstance(rows, (list, tuple)):
            return [{**row, "conversations": messages(row, number)} for number, row in enumerate(rows)]
        options = {"writer_batch_size": batch_size, "num_proc": num_proc} if isinstance(rows, Dataset) else {}
        # The turns go to a new column, because under its old type this one would keep the old keys.
        mapped = rows.map(lambda row, number: {"_turns": messages(row, number)}, with_indices=True, **options)
        return mapped.remove_columns("conversations").rename_column("_turns", "conversations")

    return standardized(dataset)


def _with_role(turn: object, roles: Mapping[str, str]) -> object:
    """Return the turn with the role that its alias stands for, if it has one."""
    if isinstance(turn, Mapping):
        alias = turn.get("role") or turn.get("from")
        if isinstance(alias, str) and alias in roles:
            return {**turn, "role": roles[alias]}
    return turn
