"""Loading the same weights, quantisation and adapter with fastmm, with plain transformers and with Unsloth."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from measure import DEVICE
from workloads import Processor, Workload

RANK = 16


@dataclass(frozen=True)
class SavedAdapter:
    """What every side loads: an adapter, and the quantisation of the model under it."""

    folder: Path
    targets: list[str]  # the full names of the layers that it adapts
    quantization: dict[str, Any] | None


def save_adapter(workload: Workload, folder: Path) -> SavedAdapter:
    """Save a new adapter on the layers that fastmm chooses. The model's own weights are not read."""
    from peft import PeftModel
    from peft.tuners.lora import LoraLayer

    from fastmm import FastModel
    from fastmm.models.loading.quantization import choose_quantization
    from fastmm.models.loading.source import Location, ModelSource

    checkpoint = ModelSource.find(Location(workload.model, {}), trust_remote_code=False)
    model = FastModel.get_peft_model(checkpoint.skeleton(), r=RANK, finetune_vision_layers=workload.train_encoder)
    torch.manual_seed(0)
    targets = []
    for name, layer in model.get_base_model().named_modules():
        if isinstance(layer, LoraLayer):
            layer.lora_A.to_empty(device="cpu")
            layer.lora_B.to_empty(device="cpu")
            layer.reset_lora_parameters("default", init_lora_weights=True)
            targets.append(name)
    PeftModel.save_pretrained(model, folder, save_embedding_layers=False)  # fastmm's own method needs a loaded model
    quantization = choose_quantization(checkpoint, None, 4 if workload.four_bit else None, workload.dtype)
    return SavedAdapter(folder, targets, quantization.to_dict() if quantization else None)


def load_fastmm(workload: Workload, adapter: SavedAdapter) -> tuple[torch.nn.Module, Processor]:
    from fastmm import FastModel

    return FastModel.from_pretrained(adapter.folder, dtype=workload.dtype, load_in_4bit=workload.four_bit)


def load_stock(workload: Workload, adapter: SavedAdapter) -> tuple[torch.nn.Module, Processor]:
    from peft import PeftModel

    options = {"dtype": workload.dtype, "device_map": DEVICE}
    if adapter.quantization:
        options["quantization_config"] = transformers.BitsAndBytesConfig.from_dict(adapter.quantization)
    auto_class = transformers.AutoModelForImageTextToText if workload.images else transformers.AutoModelForCausalLM
    model = auto_class.from_pretrained(workload.model, **options)
    for module in model.modules():
        vars(module)["support_avx512bf16_for_cpu"] = False  # or, on such a CPU, its 4-bit gradients would be wrong
    processor = transformers.AutoProcessor.from_pretrained(workload.model, padding_side="left")
    sys.modules["torchao"] = None  # type: ignore[assignment]  # hidden: PEFT refuses to add LoRA beside Colab's old one
    return PeftModel.from_pretrained(model, adapter.folder, is_trainable=True), processor


def load_unsloth(workload: Workload, adapter: SavedAdapter) -> tuple[torch.nn.Module, Processor]:
    """Load as Unsloth's vision notebooks do. The process must have imported unsloth before transformers."""
    from peft import load_peft_weights, set_peft_model_state_dict
    from peft.tuners.lora import LoraLayer
    from unsloth import FastVisionModel

    model, processor = FastVisionModel.from_pretrained(
        workload.model, dtype=workload.dtype, load_in_4bit=workload.four_bit, use_gradient_checkpointing="unsloth"
    )
    if adapter.quantization:
        check_quantized_layers(model, adapter.quantization["llm_int8_skip_modules"])
    model = FastVisionModel.get_peft_model(
        model, r=RANK, lora_alpha=RANK, target_modules=adapter.targets, use_gradient_checkpointing="unsloth"
    )
    adapted = {name for name, layer in model.get_base_model().named_modules() if isinstance(layer, LoraLayer)}
    assert adapted == set(adapter.targets), f"LoRA differs from fastmm's in {sorted(adapted ^ set(adapter.targets))}"
    set_peft_model_state_dict(model, load_peft_weights(str(adapter.folder), device="cpu"))
    return model, processor


def check_quantized_layers(model: torch.nn.Module, skipped: Sequence[str]) -> None:
    """Assert that the 4-bit layers are exactly the linear layers outside the modules that fastmm skips."""
    from bitsandbytes.nn import Linear4bit

    prefixes = tuple(f"{name}." for name in skipped)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            is_skipped = f"{name}.".startswith(prefixes)
            assert isinstance(layer, Linear4bit) != is_skipped, f"{name} is not quantised as on fastmm's side"


LOADERS = {"fastmm": load_fastmm, "release": load_fastmm, "stock": load_stock, "unsloth": load_unsloth}
