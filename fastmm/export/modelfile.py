"""The Modelfile with which Ollama serves a GGUF export.

Ollama's templates are in Go's syntax. The chat template is translated by rendering conversations of placeholders, and
taking the text that it writes between them.
"""

import re
from collections.abc import Sequence
from contextlib import suppress

from jinja2 import TemplateError

from fastmm.data.messages import Conversation
from fastmm.export.destination import MARK
from fastmm.prompts.processors import text_message
from fastmm.utils.hf_compat import Processor, tokenizer_of

_TURN, _SYSTEM = "\ue000turn\ue000", "\ue000system\ue000"  # no template holds a private-use character


def modelfile(files: Sequence[str], processor: Processor, end_tokens: Sequence[int], mark: str) -> str:
    """Return the Modelfile's text: the model and projector files, the chat template, and the stop strings."""
    lines = [f"# {MARK} {mark}", *(f"FROM ./{name}" for name in files)]
    if processor.chat_template:
        lines.append(f'TEMPLATE """{_go_template(processor)}"""')
    stops = dict.fromkeys(tokenizer_of(processor).decode([token]) for token in end_tokens)
    lines += [f'PARAMETER stop "{stop}"' for stop in stops]
    return "\n".join([*lines, "PARAMETER repeat_penalty 1", ""])  # Ollama's default would change a greedy reply


def adds_bos(processor: Processor) -> bool:
    """Whether the tokenizer puts its BOS token before a text."""
    tokenizer = tokenizer_of(processor)
    return tokenizer.encode("a")[0] == tokenizer.bos_token_id


def _go_template(processor: Processor) -> str:
    """Return a template that ranges over `.Messages`. Ollama would run any other form once per exchange.

    A template may fold the system text into the first or the last question, and may format the last turns differently.
    """
    padding = _padding_before_text(processor)

    def gaps(turns: int) -> list[str]:
        instructed, plain = (_gaps(processor, turns, system, padding) for system in (True, False))
        return [_if_else("$.System", *pair) for pair in zip(instructed, plain, strict=True)]

    only_opening, _ = gaps(1)
    opening, answer, question, last_answer, last_question, reply = gaps(5)

    def among_last(count: int) -> str:
        return f"le (len (slice $.Messages $i)) {count}"

    is_single = "or (le (len $.Messages) 1) (and $.System (le (len $.Messages) 2))"
    before_answer = _if_else(among_last(1), reply, _if_else(among_last(2), last_answer, answer))
    before_question = _if_else('eq $role "assistant"', _if_else(among_last(1), last_question, question), "")
    before_question += '{{ if eq $role "user" }}\n\n{{ end }}' + _if_else(".Images", "", _literal(padding))
    return (
        _if_else(is_single, only_opening, opening)
        + '{{ $role := "" }}{{ range $i, $_ := .Messages }}'
        + ('{{ if eq .Role "assistant" }}' + before_answer + '{{ .Content }}{{ $role = "assistant" }}')
        + ('{{ else if ne .Role "system" }}' + before_question + '{{ .Content }}{{ $role = "user" }}')
        + "{{ end }}{{ end }}"
        + _if_else('ne $role "assistant"', reply, "")
    )


def _gaps(processor: Processor, turns: int, system: bool, padding: str) -> list[str]:
    """Return the text that the template writes before each of `turns` turns and before the reply, in Go's syntax."""
    messages = [text_message(processor, ("user", "assistant")[number % 2], _TURN) for number in range(turns)]
    text = _rendered(processor, messages)
    if system:
        with suppress(TemplateError):
            text = _rendered(processor, [text_message(processor, "system", _SYSTEM), *messages])
        if _SYSTEM not in text:  # this model has no system turn
            text = text.replace(_TURN, f"{_SYSTEM}\n\n{_TURN}", 1)

    if adds_bos(processor):  # then Ollama adds it too
        text = text.removeprefix(tokenizer_of(processor).bos_token)
    gaps = text.split(_TURN)
    if len(gaps) != turns + 1:
        raise ValueError(
            "The chat template does not write each turn's text once, so it cannot be translated for Ollama. "
            "Use save_pretrained_merged, and convert that folder with llama.cpp."
        )
    gaps[:-1:2] = [gap.removesuffix(padding) for gap in gaps[:-1:2]]
    return [_literal(gap).replace(_SYSTEM, "{{ $.System }}") for gap in gaps]


def _padding_before_text(processor: Processor) -> str:
    """Return the spaces that open a question only if it has no picture, as SmolVLM's do."""
    if not hasattr(processor, "image_processor"):
        return ""
    question = text_message(processor, "user", _TURN)
    with_picture = {**question, "content": [{"type": "image"}, *question["content"]]}
    text, pictured = (_rendered(processor, [turn]).partition(_TURN)[0] for turn in (question, with_picture))
    return "" if pictured.startswith(text) else text.removeprefix(text.rstrip(" "))


def _rendered(processor: Processor, messages: Conversation) -> str:
    return processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def _if_else(condition: str, then: str, otherwise: str) -> str:
    if then == otherwise:
        return then
    return f"{{{{ if {condition} }}}}{then}" + (f"{{{{ else }}}}{otherwise}" if otherwise else "") + "{{ end }}"


def _literal(text: str) -> str:
    """Escape the braces that could open one of Go's actions, and the quotes that could close the Modelfile's string."""
    return re.sub(r'\{(?=[{"\ue000]|\Z)|"(?=")', lambda found: f"{{{{ `{found[0]}` }}}}", text)
