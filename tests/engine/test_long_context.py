from contextlib import nullcontext

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastmm.engine import parity_check
from fastmm.engine.attention import backend
from fastmm.engine.engine import Engine, ScoringBatch
from fastmm.models.layers import gradient_checkpointing
from fastmm.prompts.builder import PromptBuilder
from support.data import image_rows, picture, text_rows, user
from support.gpu_mode import gpu_mode
from support.runs import load, make_trainer, one_step


class PeakBytes(TorchDispatchMode):
    """The most bytes that the tensors made inside the block hold at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._alive = 0, {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not function.is_view and tensor.untyped_storage().nbytes() > 4096:
                self._alive = {ref: size for ref, size in self._alive.items() if not ref.expired()}
                self._alive[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
                self.peak = max(self.peak, sum(self._alive.values()))
        return result


@pytest.fixture
def short_blocks(monkeypatch):
    """So that a test's prompts count as long ones."""

    def shorten(size):
        monkeypatch.setattr(backend, "QUERY_BLOCK", size)
        monkeypatch.setattr(parity_check, "LONG_PROMPT", size)

    return shorten


GEMMA3 = pytest.param("gemma3", marks=pytest.mark.every_family)  # it needs the most of transformers' mask functions


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5", GEMMA3, "gemma3n", "softcapped", "sinks"])
def test_attention_in_blocks_leaves_the_update_exact(checkpoint, short_blocks, family):
    short_blocks(7)
    rows = text_rows(2) if family in ("softcapped", "sinks") else image_rows(2)
    one_step(checkpoint(family), *rows, max_completion_length=16, generation_kwargs={}).assert_exact()


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "softcapped"])
def test_memory_grows_with_the_length_and_not_with_its_square(checkpoint, short_blocks, family):
    short_blocks(128)
    peaks = []
    for length in (512, 2048):
        model, processor = load(checkpoint(family))
        prompt = PromptBuilder(processor).encode(
            [user(*([] if family == "softcapped" else [picture(0)]), "x" * length)]
        )
        engine = Engine(model.train())
        with PeakBytes() as watch:
            engine.score(
                ScoringBatch([prompt], torch.ones(1, length // 2, dtype=torch.long), [length // 2])
            ).logprobs.sum().backward()
        assert engine.path == "shared"
        peaks.append(watch.peak)
    assert peaks[1] < 4.2 * peaks[0]


@pytest.fixture(params=["GPU", "CPU"])
def on_gpu(request):
    with gpu_mode(triton=False) if request.param == "GPU" else nullcontext():
        yield request.param == "GPU"


@pytest.mark.parametrize("setting", ["unsloth", True])
def test_checkpointed_inputs_move_off_a_gpu_unless_plain_checkpointing_is_asked_for(
    checkpoint, monkeypatch, on_gpu, setting
):
    monkeypatch.setattr(gradient_checkpointing, "MIN_OFFLOAD_BYTES", 1)
    model, processor = load(checkpoint("qwen3_5"), use_gradient_checkpointing=setting)
    inputs, layer = [], model.get_base_model().get_decoder().layers[1]
    with layer.register_forward_pre_hook(lambda _, args: inputs.append(StorageWeakRef(args[0].untyped_storage()))):
        loss = model.train()(input_ids=torch.arange(9)[None], use_cache=False).logits.sum()
    assert loss.requires_grad and inputs[0].expired() == (on_gpu and setting == "unsloth")
    one_step(checkpoint("qwen3_5"), *image_rows(2), model=model, processor=processor).assert_exact()


@pytest.mark.parametrize(
    ("phase", "setting"),
    [
        ("sampling", "num_generations"),
        ("the reference pass", "beta=0"),
        ("the policy pass", "per_device_train_batch_size"),
        ("the backward pass", "per_device_train_batch_size"),
        ("the optimizer step", "adamw_8bit"),
    ],
)
def test_running_out_of_memory_names_the_phase_and_what_to_lower(checkpoint, monkeypatch, phase, setting):
    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    model, tokenizer = load(checkpoint("llama"))
    trainer = make_trainer(model, tokenizer, text_rows(1)[0], beta=0.1)
    here = {
        "sampling": lambda hidden: not model.training,
        "the reference pass": lambda hidden: not torch.is_grad_enabled() and trainer.fastmm.rollout,
        "the policy pass": lambda hidden: torch.is_grad_enabled() and trainer.fastmm.rollout,
    }.get(phase, lambda hidden: False)
    model.get_base_model().model.norm.register_forward_hook(lambda _, __, hidden: run_out() if here(hidden) else None)
    if phase == "the backward pass":
        next(weight for weight in model.parameters() if weight.requires_grad).register_hook(run_out)
    if phase == "the optimizer step":
        trainer.create_optimizer().register_step_pre_hook(run_out)
    with pytest.raises(torch.OutOfMemoryError, match=f"Out of memory in {phase}.*{setting}"):
        trainer.train()
