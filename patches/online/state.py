"""The values that one stage of a step hands to the next, and fastmm's state for a trainer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeGuard

from torch import Tensor

from fastmm.patches.online.adapter import SAMPLES, TrlAdapter
from fastmm.patches.online.prompt_lookup import CompletionIds, Images, PromptIds
from fastmm.patches.online.rows import LoadedRow, RowLoader
from fastmm.patches.trainer.adapter import Batch
from fastmm.patches.trainer.state import Run
from fastmm.prompts.prompt import Prompt
from fastmm.report.groups import Group
from fastmm.training.policy import Policy
from fastmm.training.types import Completion, DeferredBackward, Sample, ScoringBatch

HINTED = "fastmm_hinted"  # the entry of a batch that holds each row's `Sample` as a teacher with a hint sees it


@dataclass(frozen=True)
class Tokenized:
    """A batch's prompts, ready to sample from. The fields have the names of TRL's own variables."""

    prompt_ids: list[PromptIds]
    images: Images  # for vLLM and the logs
    multimodal_fields: Batch = field(default_factory=dict)  # empty, since each `Prompt` holds its own media


@dataclass(frozen=True)
class Turn:
    """One round of sampling. The fields have the names of TRL's own variables, of which each release takes some."""

    prompt_ids: Sequence[list[int]]
    completion_ids: list[CompletionIds]
    sampling_mask: list[list[list[int]]] | None  # a speech model's frames, which subclasses may expect to find here
    extra_fields: Batch = field(default_factory=dict)
    forward_kwargs: Batch = field(default_factory=dict)


@dataclass(frozen=True)
class Rollout:
    """The completions of one generation batch, in the order that the reward functions see."""

    samples: list[Sample]
    hinted: list[Sample] | None = None

    @property
    def prompts(self) -> list[Prompt]:
        return [sample.prompt for sample in self.samples]

    @property
    def completions(self) -> list[Completion]:
        return [sample.completion for sample in self.samples]


@dataclass(frozen=True)
class Microbatch:
    """The rows that are being trained on."""

    samples: list[Sample]
    advantages: Tensor  # empty in distillation
    upcoming: Sequence[Batch]  # the later micro-batches that come before the weights change

    @property
    def upcoming_prompts(self) -> list[Prompt]:
        return list(dict.fromkeys(sample.prompt for batch in self.upcoming for sample in batch[SAMPLES]))


@dataclass(frozen=True)
class ScoredAhead:
    """The rows of several micro-batches, which were scored in one pass."""

    samples: list[Sample]
    rows: ScoringBatch
    scores: DeferredBackward  # the log-probs and the entropies


def holds_samples(entry: object) -> TypeGuard[list[Sample]]:
    return isinstance(entry, list) and bool(entry) and isinstance(entry[0], Sample)


@dataclass(kw_only=True)
class RunState(Run):
    """fastmm's state for a trainer that samples."""

    trl: TrlAdapter
    row_loader: RowLoader
    has_dropout: bool

    # The latest result of each stage that TRL gives no way to pass on.
    rows: list[LoadedRow] = field(default_factory=list)
    first_turn: list[Prompt] = field(default_factory=list)  # the prompts that were sampled from, once they have been
    rollout: Rollout | None = None
    rewards: Tensor | None = None  # (rows of all processes, reward functions)
    logged_groups: list[Group] = field(default_factory=list)
    batch: Batch = field(default_factory=dict)  # that the loss is being computed for
    microbatch: Microbatch | None = None
    scored_ahead: ScoredAhead | None = None
    reward_inputs: Batch = field(default_factory=dict)  # while the rewards run: what they get besides TRL's arguments
    is_rescoring: bool = False  # while RLOO scores a rollout under the weights that sampled it
    teacher_rows: Sequence[int] | None = None  # while one of several teachers runs

    skipped_inputs: set[str] = field(default_factory=set)  # "text", and the media, of this step's skipped rows

    @property
    def other_scorers(self) -> list[Policy]:
        """The policies of the separate reference model and of the teachers."""
        return list(map(self.policy_of, self.trl.other_models))

    def take_groups(self) -> list[Group]:
        groups, self.logged_groups = self.logged_groups, []
        return groups

    def end_policy_pass(self) -> None:
        self.scored_ahead = None
        super().end_policy_pass()
