"""One step of SFT, DPO or KTO, from top to bottom. The trainer calls these functions in the order in which they stand.

    rows -> Example -> shared prefixes -> reference -> policy -> TRL's loss -> backward through each prompt once

TRL's loss sees a padded batch of tokens without media. Where it would call the model, it is given the engine's scores.
A hook that takes the trainer wraps TRL's method of the same name.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer

from fastmm.data.rows import Rows, as_dataset
from fastmm.data.survey import media_in
from fastmm.patches.offline import microbatches, scoring, setup
from fastmm.patches.offline.microbatches import Inputs
from fastmm.patches.offline.rows import PendingBatch, next_batches
from fastmm.patches.offline.state import MICROBATCH, Microbatch, OfflineRun
from fastmm.patches.trainer import dataloader, reference
from fastmm.patches.trainer.recovery import loop
from fastmm.training.engines import release_decoding_memory
from fastmm.training.types import Scores
from fastmm.utils import phases
from fastmm.utils.scoped import override_attr, override_attrs

init = setup.build


def prepare_dataset(
    trainer: Trainer, prepare: Callable[..., Rows], rows: Rows, *args: object, **kwargs: object
) -> Rows:
    """Let TRL tokenize a preference dataset, which is text. With media, `setup` has replaced this method."""
    if trainer.fastmm is not None and (kinds := media_in(rows)):
        raise ValueError(
            f"These rows hold {kinds[0]}, and the trainer was built for text. Give them to it as its eval_dataset."
        )
    return prepare(rows, *args, **kwargs)


def precompute_ref_logps(trainer: Trainer, precompute: Callable[..., Rows], *args: object, **kwargs: object) -> Rows:
    setup.attach(trainer)  # TRL first calls this at the end of `__init__`
    try:
        return precompute(*args, **kwargs)
    finally:
        trainer.fastmm.sharding.release()


def compute_ref_log_probs(trainer: Trainer, compute: Callable[..., object], model: nn.Module, inputs: Inputs) -> object:
    run: OfflineRun = trainer.fastmm
    (prepared,) = microbatches.prepare(run, [inputs], is_training=False)
    if MICROBATCH not in prepared:
        return compute(model, prepared)
    scoring.score_reference(run, [prepared[MICROBATCH]])
    with override_attrs([(run, "microbatch", prepared[MICROBATCH]), (run, "is_reference", True)]):
        return compute(model, inputs)


# Around the steps. Whatever ends a run, its finished steps are saved. A resumed run first loads its checkpoint.

train = loop.train
save_checkpoint = loop.save_checkpoint
save_optimizer_and_scheduler = reference.save_with_optimizer
load_from_checkpoint = reference.load_with_weights


# Ahead of each step, the data loader fetches its rows, and decodes their media in the background.


def get_dataloader(
    trainer: Trainer, build: Callable[..., DataLoader[Any]], dataset: Rows, *args: Any, **kwargs: Any
) -> Any:
    run: OfflineRun = trainer.fastmm
    loader = run.row_loader
    if loader is None or loader.collator is not run.trl.collator:
        return build(dataset, *args, **kwargs)
    if not any(dataset is own for own in run.trl.own_datasets):
        dataset = as_dataset(dataset)
    prefetch = partial(dataloader.PrefetchingDataset, loader.prefetch, run.media_threads, None)
    return dataloader.prefetching(trainer, prefetch, partial(PendingBatch, loader), build, dataset, *args, **kwargs)


# 1. Each row of the step is processed alone, and the prefixes that the rows share are found.


def get_batch_samples(
    trainer: Trainer, get: Callable[..., object], epoch: Iterator[Any], count: int, *args: object
) -> object:
    run: OfflineRun = trainer.fastmm
    release_decoding_memory()  # which a callback's `generate` may have left
    run.policy.phases.read()  # an evaluation is no part of a step
    with run.policy.phases.running(phases.MEDIA):
        batches = next_batches(epoch, count, reads_ahead=run.row_loader is not None)
        prepared = microbatches.prepare(run, batches, is_training=True) if batches else []
    return get(iter(prepared), count, *args)


def prepare_inputs(trainer: Trainer, prepare: Callable[[Inputs], Inputs], inputs: Inputs) -> Inputs:
    """An evaluation's batches come one at a time."""
    run: OfflineRun = trainer.fastmm
    if isinstance(inputs, PendingBatch) or not (run.trl.is_training or MICROBATCH in inputs):
        (inputs,) = microbatches.prepare(run, [inputs], run.trl.is_training)
    return prepare(inputs)


def training_step(trainer: Trainer, step: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
    with trainer.fastmm.in_training_step():
        return step(*args, **kwargs)


# 2. In DPO and KTO, the reference scores the whole step, before the policy holds any graph.
# 3. The policy scores the micro-batch. A prefix that a later one shares stays prefilled, and its backward waits.


def compute_loss(
    trainer: Trainer,
    compute: Callable[..., Any],
    model: nn.Module,
    inputs: Inputs,
    return_outputs: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    run: OfflineRun = trainer.fastmm
    microbatch: Microbatch | None = inputs.get(MICROBATCH)
    inputs = {name: value for name, value in inputs.items() if name != MICROBATCH}
    if microbatch is not None and return_outputs:
        microbatches.tell_fallback("compute_metrics and predict need the logits")
        inputs.update(microbatch.source or {})
    if microbatch is None or return_outputs:
        return compute(model, inputs, return_outputs, *args, **kwargs)

    if run.trl.has_reference and not run.trl.precomputes_reference and not microbatch.reference:
        scoring.score_reference(run, [microbatch, *microbatch.upcoming])
    scoring.score_policy(run, model, microbatch)
    with override_attr(run, "microbatch", microbatch):
        loss = compute(model, inputs, return_outputs, *args, **kwargs)
    logged = microbatch.policy[""]
    microbatch.policy = {"": Scores(logged.logprobs.detach(), logged.entropy)}  # without the graph
    run.latest = microbatch if run.trl.args.log_completions else None
    return loss


# 4. TRL computes its loss and its metrics. These two answer its calls of the model.


def use_reference(
    run: OfflineRun, switch: Callable[..., AbstractContextManager[None]], *args: object, **kwargs: object
) -> AbstractContextManager[None]:
    if run.microbatch is None:
        return reference.use(run, switch, *args, **kwargs)
    return override_attr(run, "is_reference", True)


def forward(run: OfflineRun, model: nn.Module, /, **inputs: Any) -> object:
    """Return the scores of the rows in `inputs` under `model`. On the fallback, the model runs."""
    microbatch = run.microbatch
    if microbatch is None:
        return model(**inputs)
    is_reference = run.is_reference or run.policy_of(model) is not run.policy
    scores = microbatch.reference if is_reference else microbatch.policy
    return scoring.as_output(scores[microbatch.prefix_of(inputs["input_ids"], inputs["labels"])], inputs["labels"])
