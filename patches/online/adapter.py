"""`TrlAdapter`: typed access to a trainer that samples, which is GRPO's, RLOO's or that of distillation."""

from asyncio import AbstractEventLoop
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fastmm.models.structure import ModelStructure
from fastmm.patches.online.edits import LOGPROBS, LOSS, TOOL_LOOP
from fastmm.patches.online.scoring_method import ScoringMethod
from fastmm.patches.online.teacher import StartingWeights
from fastmm.patches.trainer.adapter import Batch, TrainerAdapter
from fastmm.training.types import Completion, end_tokens
from fastmm.utils.scoped import override_attr

Tools = Sequence[Callable[..., object]] | None

# The entry of a batch that holds each row's `Sample` while TRL shuffles, splits and buffers the rows. For scoring and
# for subclasses they are also under `TrlAdapter.carrier`, which some releases would take for a tensor at that stage.
SAMPLES = "fastmm_samples"


class TrlAdapter(TrainerAdapter):
    """A view of one sampling trainer."""

    # Prompts

    @property
    def chat_template(self) -> str | None:
        """The template that TRL uses in place of the processor's, so that a tool's reply extends the tokens so far."""
        return getattr(self._trainer, "chat_template", None)

    @property
    def chat_template_kwargs(self) -> dict[str, object]:
        return dict(getattr(self._trainer, "chat_template_kwargs", {}))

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

    def around_tool_loop(self, block: Callable[[], AbstractContextManager[None]]) -> AbstractContextManager[None]:
        """A context in which TRL's loop of tool calls, whose turns differ between processes, runs inside `block`."""
        loop = getattr(self._trainer, TOOL_LOOP, None)
        if loop is None or self.uses_vllm or self.sharding is None:
            return nullcontext()

        def in_block(*args: object, **kwargs: object) -> object:
            with block():
                return loop(*args, **kwargs)

        return override_attr(self._trainer, TOOL_LOOP, in_block)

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
    def scoring_method(self) -> ScoringMethod:
        return ScoringMethod(self.stock_class)

    @property
    def carrier(self) -> str:
        """The entry of the batch, and the parameter of the scoring method, in which each row's `Sample` travels.

        It is where TRL would have put the images, so a subclass that was written for images passes the samples on too.
        """
        return self.scoring_method.carrier if self.has_rewards else SAMPLES

    def profiling_scoring(self) -> AbstractContextManager[object]:
        """Report a block's time to the trackers, as TRL does for its own scoring."""
        from trl.extras.profiling import profiling_context

        return profiling_context(self._trainer, LOGPROBS)

    # Rewards and the loss

    @property
    def has_rewards(self) -> bool:
        """False in distillation."""
        return hasattr(self._trainer, "reward_funcs")

    @property
    def teachers(self) -> list[nn.Module]:
        """The models that a distillation learns from."""
        several = getattr(self._trainer, "teacher_models", {}).values()
        return list(dict.fromkeys(filter(None, [*several, getattr(self._trainer, "teacher_model", None)])))

    @property
    def other_models(self) -> list[nn.Module]:
        teachers = (teacher for teacher in self.teachers if not isinstance(teacher, StartingWeights))
        unwrapped = (self.accelerator.unwrap_model(teacher, keep_torch_compile=False) for teacher in teachers)
        return [*super().other_models, *unwrapped]

    @property
    def reward_names(self) -> list[str]:
        return getattr(self._trainer, "reward_func_names", [])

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
        return getattr(self._trainer, "reward_funcs", [])

    @property
    def reward_tokenizers(self) -> list[Any]:
        return self._trainer.reward_processing_classes

    def total_rewards(self, rewards: Tensor) -> Tensor:
        """The weighted sum of `(rows, reward functions)`, on the host. It is NaN where no function applies."""
        rewards = rewards.cpu()
        return (rewards * self.reward_weights.cpu()).nansum(1).masked_fill(rewards.isnan().all(1), float("nan"))

    @property
    def resamples(self) -> bool:
        return getattr(self.args, "dynamic_sample", False)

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
        return getattr(self._trainer, "num_generations", 1)

    @property
    def evaluation_group_size(self) -> int:
        return getattr(self._trainer, "num_generations_eval", self.group_size)

    @property
    def has_reference(self) -> bool:
        if self.has_rewards:
            return super().has_reference
        return any(isinstance(teacher, StartingWeights) for teacher in self.teachers)  # its `beta` is no KL term's

    @property
    def has_kl_loss(self) -> bool:
        """Whether the KL term is part of the loss. In RLOO it is part of the reward."""
        return self.has_reference and self.method == "GRPO"

    @property
    def masks_truncated_completions(self) -> bool:
        return self._trainer.mask_truncated_completions

    @property
    def batch_dependent_term(self) -> str | None:
        """The setting, if any, that adds to the loss a term over all the tokens of a micro-batch."""
        trainer = self._trainer
        if getattr(trainer, "top_entropy_quantile", 1.0) < 1.0:
            return "top_entropy_quantile"
        if getattr(trainer, "entropy_coef", 0.0) or getattr(trainer, "use_adaptive_entropy", False):
            return "the entropy bonus"
        if getattr(trainer, "aux_loss_enabled", False):
            return "the mixture-of-experts auxiliary loss"
        return None

    @property
    def order_dependent_setting(self) -> str | None:
        """The setting, if any, that makes the loss depend on which rows share a micro-batch."""
        if getattr(self._trainer, "loss_type", None) == "bnpo" and self.args.per_device_train_batch_size > 1:
            return "loss_type='bnpo'"
        return self.batch_dependent_term

    @property
    def has_own_loss(self) -> bool:
        """Whether a subclass computes the loss."""
        return self.overrides("compute_loss", LOSS)

    # The training loop

    @property
    def micro_step(self) -> int:
        """The current micro-batch's number. Some releases advance it in `_prepare_inputs`, and others later."""
        return self._trainer._step

    @property
    def num_iterations(self) -> int:
        return getattr(self._trainer, "num_iterations", 1)

    @property
    def steps_per_generation(self) -> int:
        """The number of micro-batches that a rollout is split into."""
        return getattr(self.args, "steps_per_generation", self.args.gradient_accumulation_steps)

    @property
    def microbatches_per_rollout(self) -> int:
        """The number of micro-steps that one rollout lasts, over all its iterations."""
        return self.steps_per_generation * self.num_iterations

    @property
    def microbatches(self) -> list[Batch]:
        """The latest rollout, as TRL has split it."""
        return self._trainer._buffered_inputs

    def train_dataloader(self) -> DataLoader[Batch]:
        """Build the training loader through `_get_dataloader`, for releases that would bypass that method."""
        trainer = self._trainer
        if trainer.train_dataset is None:
            raise ValueError("Training needs a train_dataset.")
        return trainer._get_dataloader(
            dataset=trainer.train_dataset,
            description="Training",
            batch_size=trainer._train_batch_size * self.steps_per_generation,
            sampler_fn=trainer._get_train_sampler,
            is_training=True,
        )

    def set_position(self, micro_step: int, microbatches: list[Batch] | None) -> None:
        """Set TRL's micro-step and rollout, and clear its metrics. With None, TRL samples a new rollout at once."""
        self._trainer._step = micro_step
        self._trainer._buffered_inputs = microbatches
        self._trainer._metrics["train"].clear()
