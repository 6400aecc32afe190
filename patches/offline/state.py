"""A micro-batch as the engine scores it, and fastmm's state for a trainer of given completions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from fastmm.patches.offline.adapter import OfflineAdapter
from fastmm.patches.offline.rows import DialogueLoader, PendingBatch
from fastmm.patches.trainer.state import Run
from fastmm.prompts.prompt import Prompt
from fastmm.report.groups import Group, add_completion, new_group
from fastmm.sft.examples import Example, Examples
from fastmm.sft.responses import IGNORE_INDEX
from fastmm.training.types import Scores
from fastmm.utils.patching import PatchError

MICROBATCH = "fastmm_microbatch"  # the entry of a batch that holds its `Microbatch`, until the loss is computed


@dataclass(eq=False)
class Microbatch:
    """The examples behind one of TRL's batches. Each mapping has the keys of `examples`."""

    examples: Examples
    columns: Mapping[str, int]  # of TRL's padded rows, without their first
    is_preferred: Sequence[bool] | None  # for each example, in DPO and KTO
    source: PendingBatch | None  # None if TRL's collator has made the batch
    prompts: Mapping[str, Sequence[Prompt]] = field(default_factory=dict)  # what is prefilled for each example
    upcoming: Sequence["Microbatch"] = ()  # the later ones of its step
    policy: Mapping[str, Scores] = field(default_factory=dict)
    reference: Mapping[str, Scores] = field(default_factory=dict)

    def prefix_of(self, input_ids: Tensor, labels: Tensor) -> str:
        """Return the key of the examples that these padded rows are."""
        rows = list(zip(input_ids.cpu(), labels.cpu() != IGNORE_INDEX, strict=True))
        for prefix, examples in self.examples.items():
            has_the_shape = (len(examples), self.columns[prefix] + 1) == input_ids.shape
            if has_the_shape and all(map(_is_padded_as, examples, rows)):
                return prefix
        raise PatchError("TRL asks for the log-probs of rows outside its batch. pip install --upgrade fastmm-trl")


def _is_padded_as(example: Example, row: tuple[Tensor, Tensor]) -> bool:
    ids, trained = row
    is_same_length = int(trained[1:].sum()) == int(example.trained[1:].sum())
    return is_same_length and ids[: len(example)].equal(example.ids)


@dataclass(kw_only=True)
class OfflineRun(Run):
    """fastmm's state for such a trainer."""

    trl: OfflineAdapter
    row_loader: DialogueLoader | None
    microbatch: Microbatch | None = None  # while TRL computes a loss from the engine's scores
    is_reference: bool = False  # while TRL asks for the reference's
    latest: Microbatch | None = None  # for the run's log

    def begin_step(self) -> None:
        """The step began when its rows were read, which transformers does before it says so."""

    def take_groups(self) -> list[Group]:
        microbatch, self.latest = self.latest, None
        if microbatch is None:
            return []
        examples = microbatch.examples[""]
        rows = len(examples) // (2 if self.trl.method == "DPO" else 1)
        groups = [self._group(microbatch, row, examples[row]) for row in range(rows)]
        for index, example in enumerate(examples):
            text = self.trl.tokenizer.decode(example.ids[example.trained], skip_special_tokens=True)
            add_completion(groups[index % rows], text, None, self._figures(microbatch, index))
        return groups

    def _group(self, microbatch: Microbatch, row: int, example: Example) -> Group:
        if microbatch.source is None:
            return new_group(None, self.trl.tokenizer.decode(example.prompt.ids, skip_special_tokens=True), (), None)
        encoded = microbatch.source.rows[row]
        return new_group(encoded.number, encoded.dialogue.question, example.prompt.parts, None)

    def _figures(self, microbatch: Microbatch, index: int) -> dict[str, float]:
        figures = {}
        if microbatch.is_preferred is not None:
            figures["preferred"] = float(microbatch.is_preferred[index])
        if microbatch.policy:
            total = float(microbatch.policy[""].logprobs[index].sum())
            figures["log-prob per token"] = total / max(1, int(microbatch.examples[""][index].trained[1:].sum()))
            if microbatch.reference:
                figures["reward"] = self.trl.args.beta * (total - float(microbatch.reference[""].logprobs[index].sum()))
        return figures
