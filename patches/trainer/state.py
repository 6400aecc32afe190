"""`Run`, the part of fastmm's state that every trainer has."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import nn

from fastmm.patches.trainer.adapter import TrainerAdapter
from fastmm.patches.trainer.rows import BatchLoader
from fastmm.patches.trainer.sharding import Sharding
from fastmm.report.groups import Group
from fastmm.training.diagnosis import Diagnosis
from fastmm.training.policy import Policy
from fastmm.utils import phases
from fastmm.utils.scoped import skipping_idle_train_calls


@dataclass(kw_only=True)
class Run(ABC):
    """fastmm's state for one trainer, kept as `trainer.fastmm`. The edited methods pass it to each hook."""

    trl: TrainerAdapter
    policy: Policy
    sharding: Sharding
    row_loader: BatchLoader[Any] | None  # None where TRL or the user's collator reads the rows
    sampled_tokens: int = 0  # in this step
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

    def policy_of(self, wrapped: nn.Module, role: str = "reference") -> Policy:
        """The policy of the model that trains or of another that TRL scores with, however accelerate has wrapped it."""
        if wrapped is self.policy.model:  # accelerate would search every module for compiled ones
            return self.policy
        model = self.trl.accelerator.unwrap_model(wrapped, keep_torch_compile=False)
        if model is self.policy.model:
            return self.policy
        if model not in self._other_policies:
            other = self._other_policies[model] = Policy(model, self.trl.processor, keep_reference=False)
            other.announce(role)
            if self.sharding.has_plain_weights:  # or else the next step does
                other.refresh(share_encoder_with=self.policy)
        return self._other_policies[model]

    def refresh_policies(self) -> None:
        self.sharding.gather()
        self.policy.refresh()
        for other in self._other_policies.values():
            other.refresh(share_encoder_with=self.policy)

    @abstractmethod
    def take_groups(self) -> list[Group]:
        """Return the latest rows for the run's log, unless they have been taken."""

    def begin_step(self) -> None:
        self.policy.phases.read()  # an evaluation is no part of a step
        self.sampled_tokens = 0

    @contextmanager
    def in_training_step(self) -> Iterator[None]:
        """The block of one micro-batch. Whatever time no inner phase claims is the backward pass's."""
        with (
            self.policy.phases.running(phases.BACKWARD),
            skipping_idle_train_calls(self.trl.model, self.modules),
            self.sharding.microbatch(),
        ):
            yield

    def end_policy_pass(self) -> None:
        """Free what was held for further micro-batches."""
        self.policy.reset_prefix_cache()
