from contextlib import nullcontext

import peft
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastmm import FastModel
from fastmm.engine import parity_check
from fastmm.engine.attention import backend
from fastmm.engine.engine import Engine, ScoringBatch
from fastmm.engine.prefill import prefill
from fastmm.engine.scoring import lm_head
from fastmm.models.layers import gradient_checkpointing, padding
from fastmm.prompts.builder import PromptBuilder
from fastmm.prompts.prompt import Prompt
from support.data import image_rows, picture, text_rows, user
from support.gpu_mode import gpu_mode
from support.long_rows import as_if_long
from support.runs import load, make_trainer, nudge, one_step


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


@pytest.fixture
def long_rows():
    with gpu_mode(triton=False), as_if_long() as seen:
        yield seen


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", GEMMA3, pytest.param("gemma3n", marks=pytest.mark.release)])
def test_tiles_and_keys_on_the_host_leave_the_update_exact(checkpoint, long_rows, family):
    lora = {"use_gradient_checkpointing": "unsloth"}
    settings = {"max_completion_length": 20, "generation_kwargs": {"eos_token_id": list(range(20))}}
    one_step(checkpoint(family), *image_rows(2), lora=lora, **settings).assert_exact()
    assert long_rows["tiles"] and long_rows["keys from the host"]


@pytest.mark.parametrize("on_the_host", [range(1000), range(90), range(90, 1000)], ids=["all", "first", "rest"])
def test_a_shared_prefix_and_what_follows_it_may_each_be_on_the_host(checkpoint, long_rows, monkeypatch, on_the_host):
    monkeypatch.setattr(prefill, "offloads_keys", lambda runner, tokens: tokens in on_the_host)
    model, _ = load(checkpoint("llama"))
    nudge(model, 1)
    prompts = [Prompt(torch.cat([torch.arange(80), torch.full([20], row)])) for row in (1, 2)]
    tokens, weights = torch.arange(10).view(2, 5), [weight for weight in model.parameters() if weight.requires_grad]
    engine = Engine(model.train())
    engine.prefix_tree.find(prompts)
    for row, keep in enumerate([engine.prefix_tree.ancestors(prompts[1])[1:], ()]):
        engine.score(ScoringBatch(prompts, tokens, [5, 5])[row : row + 1], keep).logprobs.sum().backward()
    rows = torch.cat([torch.stack([prompt.ids for prompt in prompts]), tokens], 1)
    plain = model(input_ids=rows).logits[:, -6:-1].log_softmax(2).gather(2, tokens[..., None]).sum()
    for weight, expected in zip(weights, torch.autograd.grad(plain, weights), strict=True):
        assert (weight.grad - expected).norm() < 1e-4 * expected.norm()
    assert long_rows["keys from the host"] and len(engine.prefix_tree.ancestors(prompts[0])) == 2


def test_a_head_that_the_kernel_cannot_stand_in_for_holds_the_logits_of_a_few_tokens(checkpoint, monkeypatch):
    monkeypatch.setattr(lm_head, "OWN_FORWARD_TOKENS", 3)
    model, tokenizer = FastModel.from_pretrained(checkpoint("llama"), dtype=torch.float32, load_in_4bit=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, use_dora=True, target_modules=["lm_head", "q_proj"]))
    widths = []
    model.get_output_embeddings().register_forward_hook(lambda _, __, logits: widths.append(logits[..., 0].numel()))
    step = one_step(checkpoint("llama"), *text_rows(2), model=model, processor=tokenizer, num_generations=2)
    step.assert_exact("fallback")
    assert max(widths) == 3


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_long_batch_of_the_models_own_forward_needs_no_square_mask_for_right_padding(checkpoint, monkeypatch, side):
    model, _ = load(checkpoint("llama"))
    mask, masks = torch.arange(12) < torch.tensor([[12], [7]]), []
    mask = mask.long() if side == "right" else mask.long().flip(1)
    layer = model.get_base_model().model.layers[0].self_attn
    layer.register_forward_pre_hook(lambda _, __, given: masks.append(given["attention_mask"]), with_kwargs=True)
    expected = model.train()(input_ids=torch.arange(24).view(2, 12), attention_mask=mask).logits
    monkeypatch.setattr(padding, "MAX_MASKED", 8)
    found = model(input_ids=torch.arange(24).view(2, 12), attention_mask=mask).logits
    assert torch.allclose(found[mask.bool()], expected[mask.bool()], atol=1e-5)
    assert masks[0] is not None and (masks[1] is None) == (side == "right")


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


def test_offloading_does_not_outlast_an_interrupted_forward(checkpoint):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, _ = load(checkpoint("llama"), use_gradient_checkpointing="unsloth")
    with gpu_mode(triton=False):
        with model.get_base_model().model.norm.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            model.train()(input_ids=torch.arange(9)[None])
        model(input_ids=torch.arange(9)[None])
    with torch.autograd.graph.disable_saved_tensors_hooks("A hook was left behind."):
        assert not model.get_base_model().fastmm_activations._offloading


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
