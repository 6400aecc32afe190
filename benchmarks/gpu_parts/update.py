"""The gradient of one GRPO step on this device, against the plain transformers model run row by row in fp32 on the CPU.

The reference has the same completions and the same weights: those of a quantised layer as bitsandbytes dequantises
them. The models are tiny, so that the CPU can follow.
"""

import copy
import tempfile
from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path

import bitsandbytes as bnb
import torch
import transformers
from measure import DEVICE
from peft import PeftModel
from torch import Tensor, nn
from trl import GRPOConfig, GRPOTrainer

from gpu_parts.checkpoints import load_with_lora, randomize_adapter, tiny_checkpoint
from gpu_parts.context import Context, format_precision, half_dtypes
from gpu_parts.layers import require_sound_kernels
from support import oracle
from support.data import image_rows
from support.long_rows import as_if_long

FAMILIES = ("qwen3_vl", "qwen3_5")
GROUP, NEW_TOKENS, BETA = 4, 6, 0.1
FP32_BOUND = 1e-4  # on the relative error of the whole gradient
HALF_FACTOR = 2  # in 16 bits, the bound is this many times the error that plain transformers has in that dtype
LOSS_SCALE = 2.0**10  # the scaler's default start may overflow, and a skipped step has no gradient to compare


class RecordingReward:
    """A reward that varies within each group, and keeps what it saw."""

    __name__ = "reward"

    def __init__(self) -> None:
        self.samples: list[tuple[int, list[int], float]] = []  # row number, completion, reward

    def __call__(self, completion_ids: list[list[int]], number: list[int], **_: object) -> list[float]:
        rewards = [float(index % GROUP) for index in range(len(completion_ids))]
        self.samples.extend(zip(number, completion_ids, rewards, strict=True))
        return rewards


class GradientRecorder(transformers.TrainerCallback):
    """Keeps the gradients that the optimizer is given."""

    def __init__(self) -> None:
        self.gradients: dict[str, Tensor] = {}

    def on_pre_optimizer_step(self, *args: object, model: nn.Module, **kwargs: object) -> None:
        for name, weight in model.named_parameters():
            if weight.grad is not None:
                self.gradients[name] = weight.grad.to("cpu", torch.float32, copy=True)


def run(context: Context) -> None:
    torch.backends.cudnn.allow_tf32 = False  # or the encoder's convolution rounds its fp32 inputs to 10 bits
    cases = list(product(FAMILIES, (None, 4, 8), (torch.float32, *half_dtypes())))
    if context.small:
        cases = cases[::4]  # which still has each family, quantisation and dtype
    long_cases = [case for case in cases if case[1] == 4 and DEVICE == "cuda"]  # a CPU offloads nothing
    for (family, bits, dtype), is_long in [*product(cases, [False]), *product(long_cases, [True])]:
        what = f"gradient of tiny {family}{' as if its rows were long' * is_long}, {format_precision(bits, dtype)}"
        if dtype == torch.float16:
            what += " with the scaler"
        with context.attempt(what), as_if_long() if is_long else nullcontext({}) as seen:
            error, bound = _error_and_bound(tiny_checkpoint(context, family), bits, dtype, is_long)
            assert not is_long or len(seen) == 2, f"of the tiles and the keys on the host, only {seen} ran"
            context.add_verdict(what, "transformers in fp32", f"bound {bound:.1e}", f"error {error:.1e}", error < bound)


def _error_and_bound(folder: Path, bits: int | None, dtype: torch.dtype, is_long: bool) -> tuple[float, float]:
    checkpointing = "unsloth" if is_long else True
    model, processor = load_with_lora(folder, bits, dtype, r=4, lora_alpha=4, use_gradient_checkpointing=checkpointing)
    rows, conversations = image_rows(2, 1)
    reward, recorder = RecordingReward(), GradientRecorder()
    with tempfile.TemporaryDirectory() as output:
        args = _config(output, dtype, len(rows))
        trainer = GRPOTrainer(model, reward, args, rows, processing_class=processor, callbacks=[recorder])
        trainer.remove_callback(transformers.PrinterCallback)
        if dtype == torch.float16:
            trainer.accelerator.native_amp = True  # accelerate makes a scaler only on a GPU
            trainer.accelerator.scaler = torch.amp.GradScaler(DEVICE, init_scale=LOSS_SCALE)
        randomize_adapter(model)  # after the trainer is built, so that the KL term's reference is the base model
        model.save_pretrained(output, selected_adapters=["default"])
        plain_policy, plain_processor = oracle.load_plain(folder, output)
        plain_reference, _ = oracle.load_plain(folder)
        _copy_base_weights(model, plain_policy.get_base_model())
        _copy_base_weights(model, plain_reference)
        trainer.train()
    if trainer.fastmm.policy.path != "shared":
        raise RuntimeError("The step ran on the transformers fallback.")
    require_sound_kernels()

    samples = []
    for number, completion, value in reward.samples:
        samples.append((oracle.encode(plain_processor, conversations[number]), completion, value))
    weighted_kl = getattr(args, "use_bias_correction_kl", False)
    plain_gradient = partial(
        oracle.gradient, samples=samples, group=GROUP, beta=BETA, row_length=NEW_TOKENS, weighted_kl=weighted_kl
    )
    expected = plain_gradient(plain_policy, plain_reference)
    error = oracle.relative_error(recorder.gradients, expected)
    if dtype == torch.float32:
        return error, FP32_BOUND
    with torch.autocast("cpu", dtype):
        rounded = plain_gradient(_to_half(plain_policy, dtype), _to_half(plain_reference, dtype))
    return error, HALF_FACTOR * oracle.relative_error(rounded, expected)


def _to_half(model: PeftModel | transformers.PreTrainedModel, dtype: torch.dtype) -> nn.Module:
    """Set a plain model up as mixed precision trains it: base weights in `dtype`, and LoRA and log-probs in fp32."""
    model.zero_grad()
    for name, weight in model.named_parameters():
        if ".lora_" not in name:
            weight.data = weight.data.to(dtype)
    model.get_output_embeddings().register_forward_hook(lambda _, __, logits: logits.float())
    return model


def _config(output: str, dtype: torch.dtype, prompts: int) -> GRPOConfig:
    return GRPOConfig(
        output,
        max_steps=1,
        num_generations=GROUP,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=prompts * GROUP // 2,
        max_completion_length=NEW_TOKENS,
        generation_kwargs={"eos_token_id": list(range(40))},  # about one token in six, so that lengths differ
        beta=BETA,
        loss_type="dr_grpo",
        max_grad_norm=1e9,  # clips nothing, but has the trainer unscale the gradients before the recorder sees them
        fp16=dtype == torch.float16,
        bf16=dtype == torch.bfloat16,
        use_cpu=DEVICE == "cpu",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


@torch.no_grad()
def _copy_base_weights(model: PeftModel, plain: nn.Module) -> None:
    """Give `plain` the frozen weights that `model` computes with, after their rounding or quantisation."""
    targets = {}
    for name, weight in plain.named_parameters():
        targets[name.replace(".base_layer", "")] = weight
    for prefix, module in model.get_base_model().named_modules():
        for name, _ in module.named_parameters(recurse=False):
            if ".lora_" not in prefix:
                targets[f"{prefix}.{name}".replace(".base_layer", "")].copy_(_dequantized(module, name))


def _dequantized(module: nn.Module, name: str) -> Tensor:
    weight = getattr(module, name)
    if isinstance(weight, bnb.nn.Params4bit):
        state = copy.copy(weight.quant_state)
        state.dtype = torch.float32
        return bnb.functional.dequantize_4bit(weight.data, state)
    if isinstance(weight, bnb.nn.Int8Params):
        return bnb.functional.int8_vectorwise_dequant(weight.data, weight.SCB)
    return weight
