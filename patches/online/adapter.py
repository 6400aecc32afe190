"""`TrlAdapter`: typed access to a `GRPOTrainer`, which hides the differences between TRL's releases.

A feature that a release lacks reads as switched off. Values are read when they are needed, since users change a trainer
after they have built it.
"""

from __future__ import annotations

import inspect
from asyncio import AbstractEventLoop
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase

from fastmm.models.structure import ModelStructure
from fastmm.patches.online.edits import LOGPROBS
from fastmm.patches.rewriter.ast_edits import NoMatch
from fastmm.training.types import Completion, end_tokens
from fastmm.utils.hf_compat import Processor, checkpointing_field, tokenizer_of
from fastmm.utils.patching import PatchError

if TYPE_CHECKING:
    from trl import GRPOConfig, GRPOTrainer

Batch = dict[str, Any]  # a dataset's row, or TRL's tensors and lists with an entry for each row
Tools = Sequence[Callable[..., object]] | None

_CARRIERS = ("pixel_values", "images")

# The parameters of TRL's scoring method: those that come first in every release, the options that fastmm implements,
# and those that describe the media, which the samples replace.
_SCORING_INPUTS = ("model", "input_ids", "attention_mask", "logits_to_keep")
_SCORING_OPTIONS = ("batch_size", "compute_entropy", "compute_aux_loss", "sampling_mask")
_SCORING_MEDIA = (
    *("image_grid_thw", "image_position_ids", "image_sizes", "mm_token_type_ids", "num_images", "num_tiles"),
    *("pixel_attention_mask", "pixel_position_ids", "spatial_shapes", "token_type_ids"),
)


def carrier_of(trainer_class: type) -> str:
    """Return the name under which TRL keeps a batch's images, and passes them to its scoring method."""
    signature = inspect.signature(getattr(trainer_class, LOGPROBS))
    for name in _CARRIERS:
        with suppress(TypeError):
            signature.bind_partial(**{name: None})
            return name
    raise NoMatch(f"it could not pass its samples to {LOGPROBS}, which takes neither {' nor '.join(_CARRIERS)}")


class TrlAdapter:
    """A view of one trainer."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer = trainer

    # The model and the machine

    @property
    def args(self) -> GRPOConfig:
        return self._trainer.args

    @property
    def accelerator(self) -> Accelerator:
        return self._trainer.accelerator

    @property
    def model(self) -> nn.Module:
        return self._trainer.model

    @property
    def optimizer(self) -> Optimizer:
        return self._trainer.optimizer

    @property
    def processor(self) -> Processor:
        return self._trainer.processing_class

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return tokenizer_of(self.processor)

    @property
    def sharding(self) -> str | None:
        """The technique that splits the weights between processes, if one does."""
        if self._trainer.is_deepspeed_enabled:
            return "DeepSpeed"
        if self._trainer.is_fsdp_enabled:
            return "FSDP"
        if getattr(self._trainer, "_tp_size", 1) > 1:
            return "tensor parallelism"
        return None

    @property
    def checkpoints_gradients(self) -> bool:
        return bool(getattr(self.args, checkpointing_field(self.args)))

    # Prompts

    @property
    def chat_template(self) -> str | None:
        """The template that TRL uses in place of the processor's, so that a tool's reply extends the tokens so far."""
        return getattr(self._trainer, "chat_template", None)

    @property
    def chat_template_kwargs(self) -> dict[str, object]:
        return dict(getattr(self._trainer, "chat_template_kwargs", {}))

    @property
    def train_dataset(self) -> Any:
        return self._trainer.train_dataset

    def use_template_options(self, options: Mapping[str, object]) -> None:
        """Give TRL the prompts' chat template options, with which it renders the replies of tools."""
        if hasattr(self._trainer, "chat_template_kwargs"):
            self._trainer.chat_template_kwargs = dict(options)

    @property
    def tools(self) -> Tools:
        return getattr(self._trainer, "tools", None) or None

    def tools_of_rows(self, count: int) -> list[Tools]:
        """The tools of each row of the batch, which differ when the rows name different environments."""
        if self.environments_write_prompts:
            return [self._trainer._env_tools[name] for name in self._trainer._batch_environments]
        return [self.tools] * count

    @property
    def parses_tool_calls_of_multimodal_models(self) -> bool:
        return hasattr(self._trainer, "_is_vlm")

    @property
    def has_environments(self) -> bool:
        return self.environments_write_prompts or bool(getattr(self._trainer, "environments", None))

    @property
    def environments_write_prompts(self) -> bool:
        """Whether a row may come without a prompt, and get one from its environment."""
        return getattr(self._trainer, "environment_factories", None) is not None

    # Sampling

    @property
    def has_rollout_func(self) -> bool:
        return getattr(self._trainer, "rollout_func", None) is not None

    @property
    def uses_vllm(self) -> bool:
        return self._trainer.use_vllm

    @property
    def sends_token_ids_to_vllm(self) -> bool:
        """Whether vLLM gets token ids. From text, it may make other image tokens than the policy has."""
        return hasattr(self._trainer, "_tokenize_prompts")

    @property
    def temperature(self) -> float:
        return self._trainer.temperature

    @property
    def max_completion_length(self) -> int | None:
        return self._trainer.max_completion_length

    @property
    def generation_settings(self) -> dict[str, Any]:
        config = self._trainer.generation_config
        settings = config.to_diff_dict()
        settings["top_k"] = config.top_k  # transformers 4 leaves out a top_k of 50, which is its default
        settings.pop("transformers_version", None)
        return settings

    @property
    def eos_token_ids(self) -> list[int]:
        """Every token that ends a completion. Many releases know only the tokenizer's, and none a speech model's."""
        known = getattr(self._trainer, "eos_token_ids", None)
        if known is None or ModelStructure(self.model).frames:
            return end_tokens(self.model, self.tokenizer)
        return list(known)

    def is_truncated(self, completion: Completion) -> bool:
        """Whether a length limit ended the row. Without a finish reason, as from vLLM, the tokens decide."""
        if completion.finish_reason is not None:
            return completion.finish_reason == "length"
        settings = self.args.generation_kwargs or {}
        limit = settings.get("max_tokens", self.max_completion_length)
        if self.uses_vllm and not self.has_rollout_func and limit and len(completion.tokens) < limit:
            return False  # as at a stop string
        ends = [*self.eos_token_ids, *(settings.get("stop_token_ids") or ()), self.tokenizer.pad_token_id]
        return completion.tokens[-1] not in ends

    def leave_prompts_uncut(self) -> None:
        """Switch off the truncation to `max_prompt_length` of some releases, which would cut through media."""
        if hasattr(self._trainer, "max_prompt_length"):
            self._trainer.max_prompt_length = None

    # Scoring

    @cached_property
    def carrier(self) -> str:
        """The entry of the batch, and the parameter of the scoring method, in which each row's `Sample` travels.

        It is where TRL would have put the images, so a subclass that was written for images passes the samples on too.
        """
        return carrier_of(self._stock_class)

    def scoring_arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
        """Return the arguments of a call of the scoring method, by name."""
        names = list(self._scoring_parameters)[1:]
        if "args" in names:  # the method only forwards them
            names = list(_SCORING_INPUTS)
        return {**dict(zip(names, args, strict=False)), **kwargs}

    def scoring_request(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments that fastmm implements. One that it does not know is refused if it is switched on."""
        request = {}
        for name, value in arguments.items():
            if name in (*_SCORING_INPUTS, *_SCORING_OPTIONS):
                request[name] = value
            elif name not in (self.carrier, *_SCORING_MEDIA) and value is not None and value is not False:
                raise PatchError(
                    f"fastmm cannot score with `{name}`, an argument of {LOGPROBS} that it does not know. "
                    "Switch off the setting that needs it, or pip install --upgrade fastmm-trl."
                )
        return request

    def scoring_results(self, logprobs: Tensor, entropies: Tensor | None, aux_loss: Tensor | None) -> tuple[Any, ...]:
        """Return what this release's scoring method returns."""
        if "compute_aux_loss" in self._scoring_parameters:
            return logprobs, entropies, aux_loss
        return logprobs, entropies

    def profiling_scoring(self) -> AbstractContextManager[object]:
        """Report a block's time to the trackers, as TRL does for its own scoring."""
        from trl.extras.profiling import profiling_context

        return profiling_context(self._trainer, LOGPROBS)

    @cached_property
    def _scoring_parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(getattr(self._stock_class, LOGPROBS)).parameters

    # Rewards and the loss

    @property
    def reward_names(self) -> list[str]:
        return self._trainer.reward_func_names

    def reward_name(self, function: Callable[..., object]) -> str:
        position = [id(known) for known in self._trainer.reward_funcs].index(id(function))
        return self.reward_names[position]

    def use_event_loop(self, loop: Callable[[], AbstractEventLoop]) -> None:
        """Replace the trainer's own loop, which it has only if a reward function or a tool is async."""
        for name in ("async_loop", "async_reward_loop"):
            if hasattr(self._trainer, name):
                setattr(self._trainer, name, loop())

    @property
    def reward_weights(self) -> Tensor:
        return self._trainer.reward_weights

    @property
    def reward_functions(self) -> list[object]:
        return self._trainer.reward_funcs

    def total_rewards(self, rewards: Tensor) -> Tensor:
        """The weighted sum of `(rows, reward functions)`, on the host. It is NaN where no function applies."""
        rewards = rewards.cpu()
        return (rewards * self.reward_weights.cpu()).nansum(1).masked_fill(rewards.isnan().all(1), float("nan"))

    @property
    def batch_dependent_advantages(self) -> str | None:
        """The setting, if any, under which a group's advantages depend on the other groups of its rollout."""
        for name, value in (("scale_rewards", "batch"), ("multi_objective_aggregation", "normalize_then_sum")):
            if getattr(self.args, name, None) == value:
                return f"{name}={value!r}"
        return None

    def log_columns(self, columns: Mapping[str, Sequence[object]]) -> None:
        """Add to TRL's table of completions, where the release can. A reward function's own column wins."""
        pending = getattr(self._trainer, "_pending_extra_logs", {})
        for name, values in columns.items():
            pending.setdefault(name, list(values))

    def log_images(self, images: Sequence[Sequence[object]]) -> None:
        """Add each row's pictures to TRL's table of completions. Every process must call this."""
        if "images" in self._trainer._logs and getattr(self._trainer, "log_multimodal", True):
            of_all_processes = gather_object(images)
            if any(of_all_processes):
                self._trainer._logs["images"].extend(of_all_processes)

    @property
    def group_size(self) -> int:
        return self._trainer.num_generations

    @property
    def evaluation_group_size(self) -> int:
        return getattr(self._trainer, "num_generations_eval", self.group_size)

    @property
    def beta(self) -> float:
        return self._trainer.beta

    @property
    def masks_truncated_completions(self) -> bool:
        return self._trainer.mask_truncated_completions

    @property
    def reference_model(self) -> nn.Module | None:
        """The separate model of the KL term. An adapter has none."""
        model = self._trainer.ref_model
        if model is None:
            return None
        return self.accelerator.unwrap_model(model, keep_torch_compile=False)

    @property
    def batch_dependent_term(self) -> str | None:
        """The setting, if any, that adds to the loss a term over all the tokens of a micro-batch."""
        trainer = self._trainer
        if trainer.top_entropy_quantile < 1.0:
            return "top_entropy_quantile"
        if getattr(trainer, "entropy_coef", 0.0) or getattr(trainer, "use_adaptive_entropy", False):
            return "the entropy bonus"
        if getattr(trainer, "aux_loss_enabled", False):
            return "the mixture-of-experts auxiliary loss"
        return None

    @property
    def order_dependent_setting(self) -> str | None:
        """The setting, if any, that makes the loss depend on which rows share a micro-batch."""
        if self._trainer.loss_type == "bnpo" and self.args.per_device_train_batch_size > 1:
            return "loss_type='bnpo'"
        return self.batch_dependent_term

    @property
    def has_own_loss(self) -> bool:
        """Whether a subclass computes the loss."""
        own, stock = type(self._trainer), self._stock_class
        return own.compute_loss is not stock.compute_loss or own._compute_loss is not stock._compute_loss

    # The training loop

    @property
    def is_training(self) -> bool:
        """False during an evaluation."""
        return self.model.training

    @property
    def finished_steps(self) -> int:
        return self._trainer.state.global_step

    @property
    def micro_step(self) -> int:
        """The current micro-batch's number. Some releases advance it in `_prepare_inputs`, and others later."""
        return self._trainer._step

    @property
    def num_iterations(self) -> int:
        return self._trainer.num_iterations

    @property
    def microbatches_per_rollout(self) -> int:
        """The number of micro-steps that one rollout lasts, over all its iterations."""
        return self.args.steps_per_generation * self.num_iterations

    @property
    def microbatches(self) -> list[Batch]:
        """The latest rollout, as TRL has split it."""
        return self._trainer._buffered_inputs

    @property
    def metrics(self) -> dict[str, list[float]]:
        """The values that TRL averages at its next log."""
        return self._trainer._metrics["train" if self.is_training else "eval"]

    @property
    def evaluation_metrics(self) -> dict[str, list[float]]:
        return self._trainer._metrics["eval"]

    def scale_loss_once(self) -> None:
        """Keep accelerate from dividing the loss by the accumulation steps, which TRL's loss has already done."""
        self.accelerator.gradient_accumulation_steps = 1

    def train_dataloader(self) -> DataLoader[Batch]:
        """Build the training loader through `_get_dataloader`, for releases that would bypass that method."""
        trainer = self._trainer
        if trainer.train_dataset is None:
            raise ValueError("Training needs a train_dataset.")
        return trainer._get_dataloader(
            dataset=trainer.train_dataset,
            description="Training",
            batch_size=trainer._train_batch_size * self.args.steps_per_generation,
            sampler_fn=trainer._get_train_sampler,
            is_training=True,
        )

    def set_position(self, micro_step: int, microbatches: list[Batch] | None) -> None:
        """Set TRL's micro-step and rollout, and clear its metrics. With None, TRL samples a new rollout at once."""
        self._trainer._step = micro_step
        self._trainer._buffered_inputs = microbatches
        self._trainer._metrics["train"].clear()

    @property
    def _stock_class(self) -> type[GRPOTrainer]:
        """TRL's own class among the trainer's ancestors."""
        owners = [owner for owner in type(self._trainer).__mro__ if "_compute_loss" in vars(owner)]
        return owners[-1]
