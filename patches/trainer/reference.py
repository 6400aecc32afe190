"""The reference of a KL term, of a preference loss or of a hint: the policy as it was when the trainer was built.

For an adapter, that is a copy of the trainable weights, which stand in for the trained ones during the reference pass.
For full fine-tuning it is a copy of the model, which TRL holds as its `ref_model`. A checkpoint stores either.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch
from peft import PeftModel, load_peft_weights, set_peft_model_state_dict
from peft.utils import CONFIG_NAME
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import Trainer

from fastmm.models.loading.source import Location
from fastmm.patches.trainer.adapter import TrainerAdapter
from fastmm.patches.trainer.state import Run
from fastmm.prompts.settings import stored_inputs
from fastmm.utils import dtensor
from fastmm.utils.logging import warn_once

FILE = "kl_reference.safetensors"
_TRLS_ADAPTER = "ref"  # where checkpoints of format version 1 have the reference, if they have it


def needs_starting_weights(trl: TrainerAdapter) -> bool:
    """Whether there is a reference and no `ref_model`, so that the policy must keep a copy of its trainable weights."""
    if not trl.has_reference or trl.reference_model is not None:
        return False
    if getattr(trl.args, "sync_ref_model", False):
        warn_once("sync_ref_model=True has no effect on an adapter: its KL reference stays where training began.")
    return True


def use(
    run: Run, switch: Callable[..., AbstractContextManager[None]], *args: object, **kwargs: object
) -> AbstractContextManager[None]:
    """Swap in the adapter that training started from, where TRL's `switch` would turn the adapter off."""
    if not run.policy.reference_weights:  # `beta` was 0 when the trainer was built
        return switch(*args, **kwargs)
    return run.policy.reference()


def leave_checkpointing_on(switch_off: Callable[..., object], *args: object) -> AbstractContextManager[None]:
    """Skip TRL's switch: nothing is checkpointed without gradients, and switching back on adds a hook each time."""
    return nullcontext()


def save_with_optimizer(trainer: Trainer, save: Callable[[str], None], output_dir: str) -> None:
    """Also save the reference. transformers saves the optimizer for each checkpoint that a run can be resumed from."""
    save(output_dir)
    stored = {}
    for name, weight in _by_name(trainer.fastmm).items():
        whole = dtensor.whole(weight)
        if trainer.args.should_save:
            stored[name] = whole.cpu().contiguous()
    if stored:
        save_file(stored, Path(output_dir, FILE))


def load_with_weights(
    trainer: Trainer, load: Callable[..., None], resume_from_checkpoint: str, *args: object, **kwargs: object
) -> None:
    """Also restore the reference, and the settings that the checkpoint's rows were read with."""
    with _loading_trained_adapter(trainer.model, Path(resume_from_checkpoint)):
        load(resume_from_checkpoint, *args, **kwargs)
    restore_with_settings(trainer.fastmm, Path(resume_from_checkpoint))


def restore_with_settings(run: Run, checkpoint: Path) -> None:
    restore(run, checkpoint)
    if run.row_loader is not None:
        run.row_loader.inherit_settings(stored_inputs(Location(str(checkpoint), {})))


@torch.no_grad()
def restore(run: Run, checkpoint: Path) -> None:
    """Load the run's reference from a checkpoint, since the model may have been built from its trained weights."""
    weights = _by_name(run)
    if not weights:
        return
    if (checkpoint / FILE).exists():
        stored = load_file(checkpoint / FILE)
        for name in sorted(weights.keys() & stored.keys()):
            dtensor.assign(weights[name], stored[name])
    elif run.trl.sharding == "FSDP":
        return  # fastmm's own checkpoints have the file, and stock TRL's measure from the model as it was loaded
    elif run.policy.reference_weights and (checkpoint / _TRLS_ADAPTER / CONFIG_NAME).exists():
        with run.policy.reference():
            set_peft_model_state_dict(run.trl.model, load_peft_weights(str(checkpoint / _TRLS_ADAPTER), "cpu"))
    elif all(torch.equal(weight, run.trl.model.get_parameter(name)) for name, weight in weights.items()):
        warn_once(
            f"{checkpoint} holds no KL reference, and the model was given with its weights, so KL is measured from "
            "there. To keep the run's own reference, load the model as the run did, and resume with that."
        )


@contextmanager
def _loading_trained_adapter(model: nn.Module, checkpoint: Path) -> Iterator[None]:
    """Correct transformers' loading, within the block, of a checkpoint that has adapters in subfolders.

    Many releases load only those, and skip the trained adapter. All load TRL's reference copy as a further adapter.
    """
    if not isinstance(model, PeftModel) or not any(checkpoint.glob(f"*/{CONFIG_NAME}")):
        yield
        return
    active = model.active_adapter
    is_users_own = _TRLS_ADAPTER in model.peft_config
    trainable = {weight: weight.requires_grad for weight in model.parameters()}
    yield
    if _TRLS_ADAPTER in model.peft_config and not is_users_own:
        model.delete_adapter(_TRLS_ADAPTER)
    if (checkpoint / CONFIG_NAME).exists():
        model.load_adapter(checkpoint, "default", is_trainable=active == "default")
    model.set_adapter(active)
    for weight, requires_grad in trainable.items():
        weight.requires_grad_(requires_grad)


def _by_name(run: Run) -> dict[str, Tensor]:
    """The reference's value of each weight that trains, under the policy's name for it."""
    separate = run.trl.reference_model if run.trl.stores_reference_model else None
    shards = run.policy.shards
    weights = {}
    for name, weight in (shards.parameters if shards else dict(run.trl.model.named_parameters())).items():
        if weight in run.policy.reference_weights:
            weights[name] = run.policy.reference_weights[weight]
        elif separate is not None and weight.requires_grad:
            weights[name] = separate.get_parameter(name).detach()
    return weights
