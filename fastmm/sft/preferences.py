"""Makes batches for DPO and KTO, in TRL's layout. All the completions of a row share one `Prompt`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import torch
from torch import nn

from fastmm.data.columns import same
from fastmm.data.layouts import as_messages
from fastmm.data.messages import Row, media_parts, texts_of
from fastmm.data.parts import given_columns, is_given
from fastmm.data.placement import Notes
from fastmm.prompts.special_tokens import check_spells_no_token
from fastmm.sft.examples import Dialogue, EncodedDialogue, Example, Examples, RowCollator
from fastmm.utils.errors import RowError
from fastmm.utils.hf_compat import Processor

_LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class _PreferenceCollator(RowCollator):
    def _with_answers(self, row: Row, question: Any, answers: Sequence[Any], notes: Notes) -> Dialogue:
        """Read a question with each answer. The longest is processed, so that the token budget leaves room for all."""
        each = [self._answered(row, question, answer, notes) for answer in answers]
        wholes = [dialogue.answers[0] for dialogue in each]
        if len({type(whole) is str for whole in wholes}) > 1:
            raise RowError("One completion is text and another is messages. Give both in one form.")
        for whole in wholes:
            check_spells_no_token(whole, self.reader.builder.media_tokens)
            if not isinstance(whole, str) and media_parts(whole[len(each[0].question) :]):
                raise RowError("A completion holds media, or a tag for some. Move those turns into the `prompt`.")
        return replace(each[_longest(wholes)], answers=wholes)

    def encode(self, dialogue: Dialogue) -> EncodedDialogue:
        prompt, answers = self._process(dialogue), self._answer_ids(dialogue)
        if not isinstance(dialogue.conversation, str):
            processed = answers[_longest(dialogue.answers)]
            if not prompt.ids[len(prompt) - len(processed) :].equal(processed):
                raise RowError("The chat template writes the prompt's media differently once it is answered. Check it.")
            prompt = prompt.without_last(len(processed))
        if not all(map(len, answers)):
            raise RowError("The chat template writes nothing for a completion. Give it as the assistant's turn.")
        return EncodedDialogue(dialogue, [Example.answering(prompt, answer) for answer in answers])


class PairCollator(_PreferenceCollator):
    """For DPO. A row has a `prompt`, a `chosen` and a `rejected`, or those two as conversations that begin alike."""

    def read(self, row: Row, notes: Notes) -> Dialogue:
        answers: list[Any] = [row.get("chosen"), row.get("rejected")]
        if any(answer is None for answer in answers):
            raise RowError(f"A row needs `chosen` and `rejected`. Its columns with a value are {given_columns(row)}.")
        question = row.get("prompt")
        if all(isinstance(answer, list) for answer in answers):
            chosen, rejected = answers = list(map(as_messages, answers))
            pairs = zip(chosen[:-1], rejected[:-1], strict=False)
            shared = [turn for turn, _ in takewhile(lambda pair: same(*pair), pairs)]
            if not isinstance(question, list) and shared:  # a string beside them only repeats their first turn
                question, answers = shared, [chosen[len(shared) :], rejected[len(shared) :]]
        if not question:
            raise RowError("A row needs a `prompt`, or `chosen` and `rejected` as conversations that begin alike.")
        return self._with_answers(row, question, answers, notes)

    def examples(self, rows: Sequence[EncodedDialogue]) -> Examples:
        return {"": [row.examples[side] for side in (0, 1) for row in rows]}

    def tokens(self, rows: Sequence[EncodedDialogue]) -> dict[str, Any]:
        return self._padded(self.examples(rows))


class LabelCollator(_PreferenceCollator):
    """For KTO. A row has a `prompt`, a `completion` and a `label`, which says whether that is desirable.

    `with_kl` adds each prompt with the completion of the row before it, from which KTO estimates its KL term.
    """

    def __init__(self, model: nn.Module, processor: Processor, with_kl: bool, **settings: Any) -> None:
        super().__init__(model, processor, None, **settings)
        self._with_kl = with_kl

    def read(self, row: Row, notes: Notes) -> Dialogue:
        if not row.get("prompt") or row.get("completion") is None or not is_given(row.get("label")):
            raise RowError(
                f"A row needs `prompt`, `completion` and `label`. Its columns with a value are {given_columns(row)}."
            )
        label = _LABELS.get(str(row["label"]).strip().lower())
        if label is None:
            raise RowError(f"`label` is {row['label']!r:.60}. Give true if the completion is desirable, or false.")
        return self._with_answers({**row, "label": label}, row["prompt"], [row["completion"]], notes)

    def examples(self, rows: Sequence[EncodedDialogue]) -> Examples:
        own = [row.examples[0] for row in rows]
        if not self._with_kl:
            return {"": own}
        return {"": own, "KL_": [Example.answering(own[at].prompt, own[at - 1].completion) for at in range(len(own))]}

    def tokens(self, rows: Sequence[EncodedDialogue]) -> dict[str, Any]:
        labels = torch.tensor([row.dialogue.row["label"] for row in rows])
        return {**self._padded(self.examples(rows)), "label": labels}


def _longest(answers: Sequence[object]) -> int:
    """The index of the answer with the most characters."""
    characters = [sum(map(len, texts_of(answer))) for answer in answers]
    return characters.index(max(characters))
