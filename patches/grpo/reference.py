"""The reference policy of the KL term, where the policy is an adapter: that adapter as training found it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from peft import PeftModel
from peft.utils import CONFIG_NAME
from torch import Tensor

from fastmm.models.lora import changes_nothing
from fastmm.patches.grpo.trl_adapter import TrlAdapter


def starting_weights(trl: TrlAdapter) -> dict[Tensor, Tensor]:
    """A copy of each trained weight, if TRL would otherwise measure a warmed-up adapter against the bare base."""
    model = trl.model
    if not trl.beta or not isinstance(model, PeftModel) or trl.has_reference_adapter or changes_nothing(model):
        return {}
    return {weight: weight.detach().clone() for weight in model.parameters() if weight.requires_grad}


def load_trained_adapter(trl: TrlAdapter, checkpoint: str) -> None:
    """A checkpoint has the trained adapter at its top, and TRL's copy in a folder below. On finding such a folder,
    many releases of transformers load that alone, and silently resume with an untrained adapter."""
    has_other_adapters = any(Path(checkpoint).glob(f"*/{CONFIG_NAME}"))
    if isinstance(trl.model, PeftModel) and has_other_adapters and Path(checkpoint, CONFIG_NAME).exists():
        active = trl.model.active_adapter
        trl.model.load_adapter(checkpoint, "default", is_trainable=active == "default")
        trl.model.set_adapter(active)


@contextmanager
def holding(values: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Give each weight its value in `values` for the length of the block."""
    trained = {weight: weight.data for weight in values}
    try:
        for weight, value in values.items():
            weight.data = value.to(weight)
        yield
    finally:
        for weight, value in trained.items():
            weight.data = value
