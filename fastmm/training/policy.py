"""`Policy`, the one way to a model's engine: for a loop of your own, for the trainers, and for `generate`."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn

from fastmm.data.loading import load_data
from fastmm.data.placement import warn_notes
from fastmm.data.rows import Rows, as_dataset, each_row
from fastmm.engine.engine import Engine
from fastmm.engine.generation.sampling_params import sampling_params
from fastmm.models.modes import mixed_precision
from fastmm.models.structure import ModelStructure
from fastmm.prompts.prompt import Continuation, Prompt
from fastmm.prompts.reader import RowReader
from fastmm.prompts.settings import InputSettings, recorded_inputs
from fastmm.prompts.utterance import SpeechPromptBuilder
from fastmm.training import scoring, weights
from fastmm.training.engines import EngineSlot
from fastmm.training.scoring import Groups
from fastmm.training.sharding import ShardedModel
from fastmm.training.streaming import TextStream, reply_text
from fastmm.training.types import (
    DEFAULT_MAX_NEW_TOKENS,
    Completion,
    EncodedRow,
    GenerationSettings,
    ProgressBar,
    Reply,
    Sample,
    Scores,
    ScoringBatch,
    end_tokens,
)
from fastmm.utils import dtensor
from fastmm.utils.errors import RowError
from fastmm.utils.hf_compat import Processor, tokenizer_of
from fastmm.utils.logging import logger
from fastmm.utils.phases import PhaseTracker
from fastmm.utils.random_state import keeping_random_state
from fastmm.utils.scoped import override_attr


class Policy:
    """Samples from a model and scores its completions, and reads each prompt once for all of them.

        policy = Policy(model, processor)
        prompts = policy.encode(rows)
        groups = policy.generate(prompts, n=8, temperature=1.0)
        logprobs = policy.logprobs(prompts, groups)

    Every `Policy` of a model uses the model's one engine, so its checks, CUDA graphs and encoder cache outlive a call.
    No keys or values do, and weights may change between any two calls.

    `keep_reference=False` saves the copy of the trainable weights that `reference` needs. Prompts are built as the
    model was trained, except for the `inputs` that are given: the video settings, `use_vision`, `chat_template_kwargs`,
    `max_prompt_length` and `max_completion_length`, as in `GRPOConfig`.
    """

    def __init__(self, model: nn.Module, processor: Processor, *, keep_reference: bool = True, **inputs: Any) -> None:
        unknown = inputs.keys() - {field.name for field in fields(InputSettings)}
        if unknown:
            raise TypeError(f"{sorted(unknown)} are not known. docs/generation.md lists the settings.")
        self.model = extract_model_from_parallel(model, keep_torch_compile=False)
        self.processor = processor
        self.tokenizer = tokenizer_of(processor)
        self.structure = ModelStructure(self.model)
        self.reference_weights: dict[Tensor, Tensor] = {}  # the value that each trainable weight began with
        self.weights_version = 0  # rises when a trainer's call finds that the weights have changed
        self._wrapped = model
        self._inputs = inputs
        self._keeps_reference = keep_reference
        self._slot = EngineSlot.of(self.model)
        self._engine: Engine | None = None
        self._role: str | None = None
        self._checksum = ""
        self._has_recorded_inputs = False
        self._trainable: list[Tensor] = []
        self._reference_by_name: dict[str, Tensor] | None = None  # while the model waits to be sharded
        self._note_trainable_weights()

    @torch.inference_mode(False)
    def encode(self, rows: Rows) -> list[Prompt]:
        """Return a `Prompt` for each row. `rows` is anything that the trainer takes, or a data file's path."""
        return [row.prompt for row in self.read(self.dataset(rows))]

    def generate(
        self,
        prompts: Sequence[Prompt],
        n: int = 1,
        max_new_tokens: int | None = DEFAULT_MAX_NEW_TOKENS,
        temperature: float = 0.0,
        *,
        progress: bool = False,
        **others: Any,
    ) -> list[list[Reply]]:
        """Return `n` replies for each prompt. The arguments are those of `fastmm.generate`."""
        scoring.require_prompts(prompts)
        settings = GenerationSettings(n, max_new_tokens, temperature, **others)
        with ProgressBar(len(prompts) * settings.distinct_replies, progress) as bar:
            return self.replies(prompts, settings, bar)

    def logprobs(self, prompts: Sequence[Prompt], groups: Groups, temperature: float = 1.0) -> list[list[Tensor]]:
        """Return the log-prob of each token of each completion, as `result[row][sample]`.

        A group holds replies or lists of token ids. `temperature` divides the logits, which are never held all at once.
        """
        if not temperature > 0:
            raise ValueError(f"temperature={temperature} must be above 0. The model's own log-probs are those at 1.")

        def compute(engine: Engine, batch: ScoringBatch) -> Tensor:
            chunk_size = len(batch) if torch.is_grad_enabled() else scoring.no_grad_chunk_size(batch)
            return engine.score_alone(replace(batch, temperature=temperature), chunk_size).logprobs[batch.is_token]

        return self._for_each_token(prompts, groups, compute)

    def hidden_states(self, prompts: Sequence[Prompt], groups: Groups) -> list[list[Tensor]]:
        """Return the `(tokens, width)` input of the head that predicts each completion, as `result[row][sample]`."""
        return self._for_each_token(prompts, groups, Engine.hidden_states)

    @contextmanager
    def reference(self) -> Iterator[None]:
        """Within the block, the model has the weights that it had when this was made, and takes no gradients."""
        if not self._keeps_reference:
            raise RuntimeError(
                "This Policy was made with keep_reference=False, so it has no reference. Leave that out."
            )
        swapped_in = self.shards.swapped_in if self.shards else weights.swapped_in
        with torch.no_grad(), swapped_in(self.reference_weights):
            yield

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Under FSDP2, a block that every process enters, and in which each may make any calls without gradients.

        Outside one, every process must make the same calls. For a model that is not sharded, this does nothing.
        """
        shards = self.shards
        with ExitStack() as stack:
            if shards:
                stack.enter_context(shards.gathered())
                if shards.lockstep:
                    stack.enter_context(shards.lockstep.passes())
            yield

    def release(self) -> None:
        """Free all that the engine has cached, on the GPU and on the host. Its checks stay done."""
        self._slot.release_decoding_batch()
        self.engine.reset_encoder_cache()

    @property
    def path(self) -> str | None:
        """The path that the model runs on: "shared" or "fallback", or None before its first use."""
        return self.engine.path

    # The steps behind those, for `generate`, `evaluate`, `check` and `speak`

    @cached_property
    def reader(self) -> RowReader:
        """The reader of rows, under the model's recorded settings and the given ones."""
        base, trained = self.structure.base, recorded_inputs(self.processor)
        if trained.max_completion_length is None:
            trained = replace(trained, max_completion_length=DEFAULT_MAX_NEW_TOKENS)
        trained = trained.overridden(max_seq_length=getattr(base, "max_seq_length", None))
        return RowReader(base.config, self.processor, trained.overridden(**self._inputs))

    def dataset(self, rows: Rows) -> Rows:
        """Return the rows, which may be in a file, as a dataset."""
        if isinstance(rows, (str, os.PathLike)):
            trained = recorded_inputs(self.processor)
            return as_dataset(load_data(rows, raw_prompts=trained.raw_prompts, **trained.wording))
        if isinstance(rows, Mapping):
            raise TypeError(
                f"rows is a dict with the keys {list(rows)}. Give a list of rows, or one split of a dataset."
            )
        return as_dataset(list(rows) if isinstance(rows, Iterator) else rows)

    def read(
        self, dataset: Rows, start: int = 0, on_bad_row: Callable[[int, RowError], object] | None = None
    ) -> Iterator[EncodedRow]:
        """Yield each row from `start` on, with its prompt. A bad row raises, or else is given to `on_bad_row`."""
        for number, fetched in enumerate(each_row(dataset, start), start):
            try:
                encoded = self._encoded(number, fetched)
            except RowError as error:
                if on_bad_row is None:
                    raise
                on_bad_row(number, error)
            else:
                yield encoded

    def stream(self, prompt: Prompt, settings: GenerationSettings, show: Callable[[str], object]) -> Reply:
        """Return one reply, and give `show` each new piece of its text while it is sampled."""
        stream = TextStream(self.tokenizer, settings.stop_strings, show)
        with self.gathered(), self.refresh().streaming_to(stream.update):
            ((reply,),) = self.replies([prompt], replace(settings, n=1), ProgressBar(None, is_shown=False))
        stream.finish(reply.text)
        return reply

    def replies(self, prompts: Sequence[Prompt], settings: GenerationSettings, bar: ProgressBar) -> list[list[Reply]]:
        """Return the replies to each prompt. A seeded or a greedy call leaves the program's random numbers alone."""
        distinct = settings.distinct_replies
        config = {"pad_token_id": self.tokenizer.pad_token_id or 0, **settings.as_generation_config()}
        with ExitStack() as stack:
            if settings.seed is not None or settings.is_greedy:
                stack.enter_context(keeping_random_state())
                torch.manual_seed(settings.seed or 0)
            completions = self.sample([prompt for prompt in prompts for _ in range(distinct)], config, bar)
        replies = [self._reply(completion, settings.stop_strings) for completion in completions]
        starts = range(0, len(replies), distinct)
        return [replies[start : start + distinct] * (settings.n // distinct) for start in starts]

    def sample(self, prompts: Sequence[Prompt], config: Mapping[str, Any], bar: ProgressBar) -> list[Completion]:
        """Sample one completion for each prompt, under settings that are named as in `GenerationConfig`."""
        sampling = sampling_params(self.model, config, end_tokens(self.model, self.tokenizer))
        done = bar.n + len(prompts)
        with torch.no_grad(), self._call(prompts) as engine, engine.reporting_to(bar.count_prompt, bar.update):
            completions = engine.generate(prompts, sampling, self.tokenizer)
        bar.update(done - bar.n)  # the fallback reports no row
        return completions

    # For a trainer, whose step is many calls. Here prefills do outlive a call, for as long as the weights are the same.

    @property
    def engine(self) -> Engine:
        """The engine, as of the last `refresh`. Only tests and benchmarks use it from outside."""
        return self._engine or self.refresh()

    @property
    def phases(self) -> PhaseTracker:
        """The timer of a step's phases."""
        return self._slot.phases

    @property
    def precision(self) -> torch.dtype:
        """The coarsest floating-point type that the model computes in, under the current autocast setting."""
        return self.engine.runner.precision

    @property
    def shards(self) -> ShardedModel | None:
        """The model's sharded weights under FSDP2. Every process must ask for them together the first time."""
        shards = ShardedModel.of(self.model)
        if shards and self._reference_by_name is not None:
            self.reference_weights = shards.from_first_process(self._reference_by_name)
            self._reference_by_name = None
        return shards

    def expect_sharding(self) -> None:
        """Let go of the model's parameters, which FSDP is about to replace, so that their memory can be freed."""
        own = self.model.named_parameters() if self._keeps_reference else ()
        self._reference_by_name = {
            name: self.reference_weights.get(weight, weight) for name, weight in own if weight.requires_grad
        }
        self.reference_weights, self._trainable = {}, []

    def announce(self, role: str) -> None:
        """Have the engine tell the user which path it runs on, and call the model by this `role`."""
        self._role = role
        self._engine = self._slot.engine_for(self.model)
        self._engine.announce(role)
        self.refresh()

    def refresh(self, share_encoder_with: "Policy | None" = None) -> Engine:
        """Catch up with whatever has been done to the model. A trainer calls this before each rollout."""
        earlier, self._engine = self._engine, self._slot.engine_for(self.model)
        if self._role and earlier not in (None, self._engine):
            self._engine.announce(self._role)
        if self.shards and self.shards.fallback_reason:
            with override_attr(logger, "disabled", self._role not in (None, "policy")):  # one notice for the run
                self._engine.use_fallback(self.shards.fallback_reason)
        if share_encoder_with is not None:
            self._engine.runner.encoder_cache.share_with(share_encoder_with.engine.runner.encoder_cache)
        self._note_trainable_weights()
        return self._engine

    def roll_out(
        self,
        turns: Sequence[Continuation],
        config: Mapping[str, Any],
        eos_token_ids: Sequence[int],
        temperature: float,
        *,
        train_next: int,
        microbatch_size: int,
        may_continue: bool,
    ) -> list[Completion]:
        """Sample one turn for each row, with its log-probs at `temperature`.

        The first `train_next` prompts are prefilled with their graphs, for `score` to reuse on `microbatch_size` rows
        at a time. With `may_continue`, the next turn reads only what is new.
        """
        self._notice_weights()
        sampling = replace(sampling_params(self.model, config, eos_token_ids), logprob_temperature=temperature)
        return self.engine.generate(turns, sampling, self.tokenizer, train_next, may_continue, microbatch_size)

    def end_rollout(
        self,
        rows: Sequence[Continuation],
        completions: Sequence[Completion],
        other_scorers: Iterable["Policy"],
        is_repeatable: bool,
    ) -> list[Sample]:
        """Return finished rows as samples. `is_repeatable` says that scoring would find the log-probs of sampling."""
        self._notice_weights()
        self.engine.end_conversations()
        has_tool_images = any(row.images for row in rows)
        is_shared = has_tool_images and all(policy.engine.can_continue(rows) for policy in (self, *other_scorers))
        version = self.weights_version if is_repeatable else None
        return [Sample.of(row, done, version, is_shared) for row, done in zip(rows, completions, strict=True)]

    def in_scoring_order(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """Return each prompt once: any that is prefilled comes first, and those that share a prefix stand together."""
        self.engine.prefix_tree.find(prompts)
        return self.engine.prefix_tree.in_order([*self.engine.prefilled, *prompts])

    def prompts_of_rows(self, rows: Sequence[Prompt]) -> list[Prompt]:
        """Return the part of each whole row to prefill: its shared prefix if only text follows that, or all of it."""
        self.engine.prefix_tree.find(rows)
        return list(map(self.engine.prefix_tree.last_to_prefill, rows))

    def score(self, batch: ScoringBatch, chunk_size: int, upcoming: Sequence[Prompt] = ()) -> Scores:
        """Score a micro-batch, `chunk_size` rows at a time.

        Prompts that the `upcoming` micro-batches also need stay prefilled. Their share of the gradient arrives with the
        backward pass of the last one.
        """
        if not torch.is_grad_enabled():
            if not batch.with_aux_loss:  # which is a mean over chunks, and so depends on their size
                chunk_size = max(chunk_size, scoring.no_grad_chunk_size(batch))
            return self.engine.score_alone(batch, chunk_size)
        self._notice_weights()
        keep = self.engine.prompts_to_keep(batch.prompts, upcoming)
        return Scores.joined([self.engine.score(chunk, keep) for chunk in batch.chunks(chunk_size)])

    def score_with_others(
        self, batch: ScoringBatch, others: ScoringBatch | None, upcoming: Sequence[Prompt] = ()
    ) -> tuple[Scores, Scores | None]:
        """Score a micro-batch in one pass, and on the same prefills `others`, which get no gradient."""
        self._notice_weights()
        keep = self.engine.prompts_to_keep(batch.prompts, upcoming)
        of_others = None
        if others is not None:
            self.engine.prefill(batch, keep)
            of_others = self.rescore(others)
        return self.engine.score(batch, keep), of_others

    @torch.no_grad()
    def rescore(self, batch: ScoringBatch) -> Scores:
        """Score rows without gradients, on any prefills that the policy pass holds. The weights must be that pass's."""
        return self.engine.score_alone(batch, scoring.no_grad_chunk_size(batch), borrows=True)

    def states(self, batch: ScoringBatch, upcoming: Sequence[Prompt] = ()) -> Tensor:
        """The twin of `score` that returns the head's `(rows, columns, width)` input, with 0 on padding."""
        if torch.is_grad_enabled():
            self._notice_weights()
            states = self.engine.hidden_states(batch, self.engine.prompts_to_keep(batch.prompts, upcoming))
        else:
            with self.engine.caching_any_encoder():
                states = self.engine.hidden_states(batch)
        where = batch.is_token.nonzero(as_tuple=True)
        return states.new_zeros(*batch.tokens.shape, states.shape[1]).index_put(where, states)

    def score_no_grad(self, batch: ScoringBatch) -> Scores:
        """Score rows that get no gradient. The last prompt stays prefilled for the next micro-batch's."""
        self._notice_weights()
        return self.engine.score_no_grad(batch)

    def reset_prefix_cache(self) -> None:
        """Free every prefill that is held, as before an optimizer step or after an interrupted one."""
        self.engine.reset_prefix_cache()

    def _notice_weights(self) -> None:
        """Drop the keys and values that other weights made."""
        checksum = weights.checksum(self._trainable)
        if checksum == self._checksum:
            return
        if self.engine.kept:
            raise RuntimeError(
                "The weights changed between two micro-batches that share a prompt, so that prompt's gradient would be "
                "wrong. Change weights only between optimizer steps, such as in a callback's on_step_end."
            )
        self._checksum = checksum
        self.weights_version += 1
        self.reset_prefix_cache()

    def _note_trainable_weights(self) -> None:
        """A weight that is unfrozen later joins the reference here, before it has had a gradient from this policy."""
        shards = self.shards
        if self._reference_by_name is not None:
            return
        self._trainable = weights.trainable_weights(shards.parameters.values() if shards else self.model.parameters())
        if self._keeps_reference:
            for weight in self._trainable:
                if weight not in self.reference_weights:
                    self.reference_weights[weight] = dtensor.whole(weight).clone()

    @contextmanager
    def _call(self, prompts: Sequence[Prompt]) -> Iterator[Engine]:
        """One call that stands alone: it uses no prefill of another, and leaves none."""
        with_gradients = torch.is_grad_enabled()
        if with_gradients and self.shards and not self.shards.is_gathered:
            raise NotImplementedError(
                "Under FSDP2, only TRL's trainers take gradients through a Policy. For a loop of your own, use DDP."
            )
        with ExitStack() as stack:
            stack.enter_context(self._slot.in_use())
            stack.enter_context(torch.inference_mode(False))  # training could not use tensors that were cached in it
            stack.enter_context(torch.set_grad_enabled(with_gradients))
            stack.enter_context(self.gathered())
            stack.enter_context(mixed_precision(self.structure.base))
            torch.clear_autocast_cache()  # within a user's autocast, it would outlive an optimizer step
            engine = self.refresh()
            if not with_gradients:
                stack.enter_context(engine.caching_any_encoder())
            stack.callback(engine.drop_prompts, prompts)  # a user may hold the prompts of a whole dataset
            yield engine

    def _for_each_token(
        self, prompts: Sequence[Prompt], groups: Groups, compute: Callable[[Engine, ScoringBatch], Tensor]
    ) -> list[list[Tensor]]:
        """Run `compute`, which returns an entry for each token of a batch, and cut its result into completions."""
        batch = scoring.batch_of_groups(self.structure, prompts, groups)
        if not batch:
            return [[] for _ in groups]
        if torch.is_grad_enabled() and not self.structure.frames:
            self._record_inputs(prompts)
        with self._call(prompts) as engine:
            (values,) = scoring.as_forward_of(self._wrapped, lambda: (compute(engine, batch),), batch.tokens)
        rows = iter(values.split(batch.lengths))
        return [[next(rows) for _ in group] for group in groups]

    def _record_inputs(self, prompts: Sequence[Prompt]) -> None:
        """Store the settings that the model trains with, so that its adapter and its export build the same prompts."""
        if not self._has_recorded_inputs:
            self.reader.record()
            self._has_recorded_inputs = True
        self.reader.record_media([{"role": "user", "content": list(prompt.parts)} for prompt in prompts])

    def _encoded(self, number: int, fetched: Mapping[str, Any] | RowError) -> EncodedRow:
        if isinstance(fetched, RowError):
            raise fetched
        notes: dict[str, str] = {}
        try:
            if self.structure.frames:
                builder = SpeechPromptBuilder(self.tokenizer, self.structure.base.config)
                row, prompt = dict(fetched), builder.utterance(fetched).encoded
            else:
                row, prompt = self.reader.read(fetched, notes)
        except RowError as error:
            raise RowError(f"Row {number}: {error}") from error
        warn_notes({**notes, **prompt.notes})
        return EncodedRow(number, row, prompt)

    def _reply(self, completion: Completion, stop: Sequence[str]) -> Reply:
        text = "" if completion.frames else reply_text(self.tokenizer, completion.tokens, stop)
        logprobs, reason = completion.logprobs or [], completion.finish_reason or "length"
        return Reply(text, completion.tokens, logprobs, reason, completion.frames)
