"""The line with which a run begins. The engine adds the path, once it has tried the model on a first prompt."""

from fastmm.models.loading.quantization import describe_precision
from fastmm.models.structure import ModelStructure
from fastmm.patches.online.adapter import TrlAdapter
from fastmm.utils import gpu


def summary(trl: TrlAdapter) -> str:
    """The model, its precision, the device and the trainable weights."""
    base = ModelStructure(trl.model).base
    name = base.name_or_path or type(base).__name__
    precision = describe_precision(trl.model)
    if trl.accelerator.mixed_precision != "no":
        precision += f", {trl.accelerator.mixed_precision} mixed precision"

    trainable = sum(weight.numel() for weight in trl.model.parameters() if weight.requires_grad)
    share = trainable / base.num_parameters()  # which counts two weights in each byte of a 4-bit layer
    return f"GRPO on {name} ({precision}), on {_device(trl)}, with {trainable:,} trainable weights ({share:.1%})."


def _device(trl: TrlAdapter) -> str:
    """Described alike in every process, so that only one of them prints the summary."""
    device = ModelStructure(trl.model).base.device
    name = gpu.card(device).name if gpu.is_gpu(device) else device.type.upper()
    processes = trl.accelerator.num_processes
    if processes > 1:
        return f"{name} in {processes} processes"
    return name
