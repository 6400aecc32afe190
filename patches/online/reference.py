"""The reference policy of the KL term: the policy as it was when the trainer was built.

For an adapter, that is a copy of the trainable weights, which stand in for the trained ones during the reference pass.
For full fine-tuning it is a copy of the model, which TRL holds as its `ref_model`. A checkpoint stores either.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from peft import PeftModel, load_peft_weights, set_peft_model_state_dict
from peft.utils import CONFIG_NAME
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from fastmm.patches.online.adapter import TrlAdapter
from fastmm.patches.online.state import RunState
from fastmm.utils.logging import warn_once

FILE = "kl_reference.safetensors"
_TRLS_ADAPTER = "ref"  # where checkpoints of format version 1 have the reference, if they have it


def needs_starting_weights(trl: TrlAdapter) -> bool:
    """Whether there is a KL term and no `ref_model`, so that the policy must keep a copy of its trainable weights."""
    if not trl.beta or trl.reference_model is not None:
        return False
    if trl.args.sync_ref_model:
        warn_once("sync_ref_model=True has no effect on an adapter: its KL reference stays where training began.")
    return True


def save(run: RunState, checkpoint: Path) -> None:
    weights = _by_name(run)
    if weights:
        save_file({name: weight.contiguous() for name, weight in weights.items()}, checkpoint / FILE)


@torch.no_grad()
def restore(run: RunState, checkpoint: Path) -> None:
    """Load the run's reference from a checkpoint, since the model may have been built from its trained weights."""
    weights = _by_name(run)
    if not weights:
        return
    if (checkpoint / FILE).exists():
        stored = load_file(checkpoint / FILE)
        for name in weights.keys() & stored.keys():
            weights[name].copy_(stored[name])
    elif run.policy.reference_weights and (checkpoint / _TRLS_ADAPTER / CONFIG_NAME).exists():
        with run.policy.reference():
            set_peft_model_state_dict(run.trl.model, load_peft_weights(str(checkpoint / _TRLS_ADAPTER), "cpu"))
    elif all(torch.equal(weight, run.trl.model.get_parameter(name)) for name, weight in weights.items()):
        warn_once(
            f"{checkpoint} holds no KL reference, and the model was given with its weights, so KL is measured from "
            "there. To keep the run's own reference, load the model as the run did, and resume with that."
        )


@contextmanager
def loading_trained_adapter(model: nn.Module, checkpoint: Path) -> Iterator[None]:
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


def _by_name(run: RunState) -> dict[str, Tensor]:
    """The reference's value of each weight that trains, under the policy's name for it."""
    separate = run.trl.reference_model
    weights = {}
    for name, weight in run.trl.model.named_parameters():
        if weight in run.policy.reference_weights:
            weights[name] = run.policy.reference_weights[weight]
        elif separate is not None and weight.requires_grad:
            weights[name] = separate.get_parameter(name).detach()
    return weights
