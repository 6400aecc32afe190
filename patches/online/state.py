"""The values that one stage of a step hands to the next, and the state that lives beside a trainer."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeGuard

from torch import Tensor, nn

from fastmm.engine.engine import Engine, ScoringBatch
from fastmm.engine.scoring.prefix_grad import DeferredBackward
from fastmm.engine.types import Completion
from fastmm.patches.online.adapter import Batch, TrlAdapter
from fastmm.patches.online.prompt_lookup import Images
from fastmm.patches.online.rows import LoadedRow, RowLoader
from fastmm.patches.online.token_ids import CompletionIds, PromptIds
from fastmm.prompts.prompt import Continuation, Prompt
from fastmm.report.groups import Group
from fastmm.training.diagnosis import Diagnosis

# The entry of TRL's batch that holds each row's `Sample`. TRL shuffles and splits it with the rows, and passes it back
# whenever it needs log-probs, and so does any subclass that was written for images.
SAMPLES = "pixel_values"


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
    logprobs: None = None  # TRL would take any for another sampler's, and correct for the difference
    extra_fields: Batch = field(default_factory=dict)
    forward_kwargs: Batch = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Sample:
    """One row of a rollout. The rows of a group hold the same `prompt` object."""

    prompt: Prompt
    completion: Completion
    weights_version: int | None  # of the weights whose log-probs `completion` holds; None if scoring may find others
    segment: Prompt | None = None  # the completion with the images that tools returned in it, if any did

    @classmethod
    def of(cls, row: Continuation, completion: Completion, weights_version: int | None, is_shared: bool) -> "Sample":
        """A model that cannot read a tool's images after a shared prompt gets them among the prompt's own."""
        if not row.images:
            return cls(row.prompt, completion, weights_version)
        if is_shared:
            return cls(row.prompt, completion, weights_version, row.segment())
        return cls(replace(row.whole, ids=row.prompt.ids, media_in_completion=True), completion, weights_version)

    @property
    def segments(self) -> list[Prompt]:
        """All that holds the row's media."""
        return [self.prompt] if self.segment is None else [self.prompt, self.segment]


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


@dataclass(frozen=True)
class TokenScores:
    """What TRL's loss is given, under the names of TRL's own variables."""

    logps: Tensor  # (rows, columns)
    entropies: Tensor | None  # (rows, columns)
    aux_loss: Tensor | None


def holds_samples(entry: object) -> TypeGuard[list[Sample]]:
    return isinstance(entry, list) and bool(entry) and isinstance(entry[0], Sample)


@dataclass
class RunState:
    """What lives beside one trainer, as `trainer.fastmm`. The edited methods pass it to each hook."""

    trl: TrlAdapter
    row_loader: RowLoader
    has_dropout: bool
    starting_weights: dict[Tensor, Tensor]  # of the adapter, if there is a KL term

    # The latest result of each stage that TRL gives no way to pass on.
    rows: list[LoadedRow] = field(default_factory=list)
    first_turn: list[Prompt] = field(default_factory=list)  # the prompts that were sampled from, once they have been
    rollout: Rollout | None = None
    rewards: Tensor | None = None  # (rows of all processes, reward functions)
    logged_groups: list[Group] = field(default_factory=list)
    microbatch: Microbatch | None = None
    scored_ahead: ScoredAhead | None = None
    reward_inputs: Batch = field(default_factory=dict)  # while the rewards run: what they get besides TRL's arguments

    weights_version: int = 0  # rises whenever the weights may have changed
    sampled_tokens: int = 0  # in this step
    skipped_inputs: set[str] = field(default_factory=set)  # "text", and the media, of this step's skipped rows
    diagnosis: Diagnosis | None = None
    _engines: dict[nn.Module, Engine] = field(default_factory=dict)

    @property
    def policy(self) -> Engine:
        return self.engine(self.trl.model)

    @property
    def scorers(self) -> list[Engine]:
        """The engines that score a rollout."""
        reference = self.trl.reference_model
        return [self.policy] if reference is None else [self.policy, self.engine(reference)]

    @cached_property
    def modules(self) -> list[nn.Module]:
        """The policy's modules, as training found them."""
        return list(self.trl.model.modules())

    @cached_property
    def media_threads(self) -> ThreadPoolExecutor:
        """All the data loaders decode on these. Unlike worker processes, they share frames without copying them."""
        return ThreadPoolExecutor(max(1, self.trl.args.dataloader_num_workers), thread_name_prefix="fastmm-media")

    def engine(self, wrapped: nn.Module) -> Engine:
        """The engine of the policy or of a separate reference model, however accelerate has wrapped it."""
        model = self._unwrapped(wrapped)
        if model not in self._engines:
            role = "policy" if model is self._unwrapped(self.trl.model) else "reference"
            head_in_fp32 = getattr(self.trl.args, "cast_lm_head_to_fp32", False)
            self._engines[model] = Engine(model, self.trl.temperature, head_in_fp32, role)
            self.refresh_encoder_caches()
        return self._engines[model]

    def refresh_encoder_caches(self) -> None:
        """Drop the results of an encoder that has changed, and let the reference model share the policy's."""
        shared = self.policy.runner.encoder_cache
        shared.refresh()
        for engine in self._engines.values():
            if engine.runner.encoder_cache is not shared:
                engine.runner.encoder_cache.share_with(shared)

    def weights_will_change(self) -> None:
        """No keys, values or log-probs may outlive the weights that made them."""
        self.weights_version += 1
        self.scored_ahead = None
        for engine in self._engines.values():
            engine.reset_prefix_cache()

    def _unwrapped(self, model: nn.Module) -> nn.Module:
        if model in self._engines:  # accelerate would search every module for compiled ones
            return model
        return self.trl.accelerator.unwrap_model(model, keep_torch_compile=False)
