"""The values that one stage of a step hands to the next, and fastmm's state for a trainer."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeGuard

from torch import Tensor, nn

from fastmm.patches.online.adapter import Batch, TrlAdapter
from fastmm.patches.online.prompt_lookup import CompletionIds, Images, PromptIds
from fastmm.patches.online.rows import LoadedRow, RowLoader
from fastmm.prompts.prompt import Prompt
from fastmm.report.groups import Group
from fastmm.training.diagnosis import Diagnosis
from fastmm.training.policy import Policy
from fastmm.training.types import Completion, DeferredBackward, Sample, ScoringBatch

# The entry of a batch that holds each row's `Sample` while TRL shuffles, splits and buffers the rows. For scoring and
# for subclasses they are also under `TrlAdapter.carrier`, which some releases would take for a tensor at that stage.
SAMPLES = "fastmm_samples"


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
    advantages: Tensor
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


@dataclass
class RunState:
    """fastmm's state for one trainer, kept as `trainer.fastmm`. The edited methods pass it to each hook."""

    trl: TrlAdapter
    policy: Policy
    row_loader: RowLoader
    has_dropout: bool

    # The latest result of each stage that TRL gives no way to pass on.
    rows: list[LoadedRow] = field(default_factory=list)
    first_turn: list[Prompt] = field(default_factory=list)  # the prompts that were sampled from, once they have been
    rollout: Rollout | None = None
    rewards: Tensor | None = None  # (rows of all processes, reward functions)
    logged_groups: list[Group] = field(default_factory=list)
    microbatch: Microbatch | None = None
    scored_ahead: ScoredAhead | None = None
    reward_inputs: Batch = field(default_factory=dict)  # while the rewards run: what they get besides TRL's arguments

    sampled_tokens: int = 0  # in this step
    skipped_inputs: set[str] = field(default_factory=set)  # "text", and the media, of this step's skipped rows
    diagnosis: Diagnosis | None = None
    _other_policies: dict[nn.Module, Policy] = field(default_factory=dict)

    @cached_property
    def modules(self) -> list[nn.Module]:
        """The policy's modules, listed once, since a walk over them is slow."""
        return list(self.trl.model.modules())

    @cached_property
    def media_threads(self) -> ThreadPoolExecutor:
        """The threads on which all data loaders decode. Unlike worker processes, they need not copy frames."""
        return ThreadPoolExecutor(max(1, self.trl.args.dataloader_num_workers), thread_name_prefix="fastmm-media")

    @property
    def reference_policies(self) -> list[Policy]:
        """The policy of the separate reference model, if there is one."""
        model = self.trl.reference_model
        return [] if model is None else [self.policy_of(model)]

    def policy_of(self, wrapped: nn.Module) -> Policy:
        """The policy of the model that trains or of another that TRL scores with, however accelerate has wrapped it."""
        if wrapped is self.policy.model:  # accelerate would search every module for compiled ones
            return self.policy
        model = self.trl.accelerator.unwrap_model(wrapped, keep_torch_compile=False)
        if model is self.policy.model:
            return self.policy
        if model not in self._other_policies:
            other = self._other_policies[model] = Policy(model, self.trl.processor, keep_reference=False)
            other.announce("reference")
            other.refresh(share_encoder_with=self.policy)
        return self._other_policies[model]

    def refresh_policies(self) -> None:
        self.policy.refresh()
        for other in self._other_policies.values():
            other.refresh(share_encoder_with=self.policy)

    def end_policy_pass(self) -> None:
        """Free the prefills and the scores that were held for further micro-batches."""
        self.scored_ahead = None
        self.policy.reset_prefix_cache()
