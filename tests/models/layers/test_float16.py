"""Models whose activations pass 65,504 compute in fp16, and agree with plain transformers in fp32."""

import functools
from collections import Counter
from contextlib import nullcontext

import peft
import pytest
import torch
from datasets import Dataset
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

import fastmm
from fastmm import FastModel
from fastmm.engine.generation import kv_cache
from fastmm.engine.generation.fusion.modules import FusedAttention, FusedLayer, FusedMLP, FusedNorm
from fastmm.engine.model_runner import TOLERANCE
from fastmm.models.layers.wide import is_wide
from support import oracle, outliers
from support.data import image_rows, text_rows, user
from support.gpu_mode import gpu_mode
from support.media import tone
from support.runs import make_trainer, nudge, plain_twin

CLOSE = TOLERANCE[torch.float16]
FAMILIES = ["gemma3", "gemma4", "qwen3_5", "qwen3_vl", "llama"]
VARIANTS = {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "experts": ("experts", {"num_experts_per_tok": 4}),  # all of them, so that rounding cannot change the choice
}

pytestmark = pytest.mark.every_family


@pytest.fixture(scope="module")
def planted(checkpoint, tmp_path_factory):
    """`planted(family)` is the folder of a tiny model with outliers."""

    @functools.cache
    def folder(name):
        family, config = VARIANTS.get(name, (name, {}))
        return outliers.plant(checkpoint(family), tmp_path_factory.mktemp(family), **config)

    return folder


class Products(TorchDispatchMode):
    """Counts the multiplications of two matrices by their dtype, in the forward and the backward."""

    def __init__(self):
        super().__init__()
        self.work = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            left, right = args[-2:]
            self.work[left.dtype] += left.numel() * right.shape[1]
        return operator(*args, **kwargs or {})

    @property
    def share_in_fp16(self):
        return self.work[torch.float16] / self.work.total()


def load(folder, bits=16, lora=None, **options):
    options = {"dtype": torch.float16, "load_in_4bit": bits == 4, "load_in_8bit": bits == 8, **options}
    model, processor = FastModel.from_pretrained(folder, use_gradient_checkpointing=True, **options)
    if lora is not None:
        model = FastModel.get_peft_model(model, r=4, lora_alpha=4, **lora)
        nudge(model, 1, size=0.02)
    return model, processor


def twin_of(model, folder):
    """Plain transformers in fp32 on the CPU, with the model's weights as they are now, dequantised."""
    twin, processor = plain_twin(model, folder)
    layers = dict(twin.named_modules())
    for name, layer in model.named_modules():
        if type(layer).__module__.startswith("bitsandbytes"):
            weight = peft.utils.integrations.dequantize_module_weight(layer)
            layers[name].weight.data = weight.float().cpu()
    return twin, processor


def rows_for(processor):
    return image_rows(1) if hasattr(processor, "tokenizer") else text_rows(1)


def for_model(inputs, model):
    return {
        name: value.to(model.device, torch.half if value.is_floating_point() else None)
        for name, value in inputs.items()
    }


def error(found, expected):
    return oracle.relative_error({"": found.cpu()}, {"": expected})


def noting(function, see):
    return lambda *args, **kwargs: (see(*args), function(*args, **kwargs))[1]


def train_in_fp16(trainer):
    """One step under autocast and the gradient scaler, which accelerate sets up only on a GPU. Return the gradient."""
    accelerator = trainer.accelerator
    accelerator.native_amp = True
    accelerator.scaler = torch.amp.GradScaler(accelerator.device.type, init_scale=2.0**10)
    gradient = {}

    def keep(*_):
        gradient.update({n: w.grad.cpu().clone() for n, w in trainer.model.named_parameters() if w.grad is not None})

    trainer.create_optimizer().register_step_pre_hook(keep)
    trainer.train()
    assert accelerator.scaler.get_scale() == 2**10
    return gradient


@pytest.mark.parametrize("family", [*FAMILIES, "gemma3n", "qwen2_5_vl", "experts", "biased"])
@torch.no_grad()
def test_forward_and_generate_need_no_autocast(planted, family):
    plain, processor = oracle.load_plain(planted(family))
    inputs = oracle.encode(processor, rows_for(processor)[1][0])
    expected = plain(**inputs, output_hidden_states=True)
    assert max(state.abs().max() for state in expected.hidden_states) > 65_504
    assert not plain.half()(**for_model(inputs, plain)).logits.isfinite().all()

    model, _ = load(planted(family))
    with Products() as products:
        found = model(**for_model(inputs, model)).logits
    assert error(found, expected.logits) < CLOSE and products.share_in_fp16 > 0.95

    options = {"max_new_tokens": 2, "min_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    generated = model.generate(**for_model(inputs, model), **options)
    completion = generated.sequences[0, -2:].tolist()
    logprobs = torch.cat(generated.logits).log_softmax(-1)[range(2), completion]
    assert error(logprobs, oracle.row_logprobs(oracle.load_plain(planted(family))[0], inputs, completion)) < CLOSE


@pytest.mark.parametrize(
    ("family", "loading", "lora"),
    [
        ("gemma3", {"bits": 4}, {}),
        ("gemma4", {}, {}),
        ("qwen3_5", {"bits": 4}, {}),
        ("qwen3_vl", {}, {}),
        ("llama", {"bits": 8}, {"modules_to_save": ["lm_head"]}),
        ("llama", {"bits": 4}, {"use_dora": True}),
        ("llama", {}, {"target_modules": ["q_proj", "down_proj"]}),
        ("llama", {"full_finetuning": True}, None),
        ("llama", {"dtype": torch.float32}, {}),
        ("llama with biases", {}, {}),
        ("llama with biases", {}, {"bias": "all", "lora_bias": True}),
        ("experts", {}, {}),
    ],
)
def test_a_grpo_step_has_the_gradient_of_fp32(planted, family, loading, lora):
    folder = planted(family)
    model, processor = load(folder, lora=lora, **loading)
    rows, meanings = rows_for(processor)
    settings = {"fp16": True, "use_cpu": model.device.type == "cpu", "beta": 0.1, "max_completion_length": 4}
    trainer = make_trainer(model, processor, rows, **settings)
    reference, plain_processor = twin_of(model, folder)
    nudge(model, 2, size=0.01)
    policy, _ = twin_of(model, folder)
    with Products() as products:
        found = train_in_fp16(trainer)
    assert trainer.fastmm.policy.path == "shared"

    inputs = oracle.encode(plain_processor, meanings[0])
    samples = [(inputs, completion, reward) for _, completion, reward in trainer.reward_funcs[0].seen]
    expected = oracle.gradient(policy, reference, samples, group=4, **oracle.loss_of(trainer.args))
    assert oracle.relative_error(found, expected) < CLOSE
    for layer in ("o_proj", "down_proj"):  # their gradients are the smallest, and would not show in the whole
        ours, theirs = ({name: grad for name, grad in side.items() if layer in name} for side in (found, expected))
        assert not theirs or oracle.relative_error(ours, theirs) < CLOSE
    assert products.share_in_fp16 > 0.9 or lora.get("use_dora")  # PEFT measures DoRA's weights in fp32


@pytest.mark.parametrize(
    ("family", "bits", "fused"),
    [
        ("gemma3", 4, {FusedNorm, FusedAttention, FusedMLP}),
        ("gemma3n", 16, {FusedNorm, FusedMLP}),
        ("gemma4", 16, {FusedNorm, FusedMLP}),
        ("qwen3_5", 4, {FusedNorm, FusedLayer}),
        ("qwen3_vl", 8, {FusedNorm, FusedLayer}),
        pytest.param("llama", 4, {FusedNorm, FusedLayer}, marks=pytest.mark.slow),  # in Triton's interpreter
        ("llama with biases", 16, {FusedNorm, FusedLayer}),
    ],
)
def test_decoding_stays_fused_and_graphed_with_its_cache_in_fp16(planted, said, monkeypatch, family, bits, fused):
    seen, cache_dtypes = set(), set()

    def see(module, *_):
        if torch.is_autocast_enabled(model.device.type):  # a real step, and not the search for fused modules
            seen.add(type(module))

    for kind in (FusedNorm, FusedAttention, FusedMLP, FusedLayer):
        monkeypatch.setattr(kind, "__call__", noting(kind.__call__, see))
    monkeypatch.setattr(kv_cache, "attend", noting(kv_cache.attend, lambda _, kv, *__: cache_dtypes.add(kv.keys.dtype)))

    with nullcontext() if torch.cuda.is_available() else gpu_mode(triton=family == "llama") as device:
        model, processor = load(planted(family), bits, lora={})
        rows, meanings = rows_for(processor)
        (replies,) = fastmm.generate(model, processor, rows, n=2, max_new_tokens=3, temperature=1.0, seed=0)
    assert seen == fused and cache_dtypes == {torch.float16}
    if family != "gemma3n":  # in older releases of transformers, its forward copies from the host
        assert device is None or device.replays
        assert not [line for line in said if "slow" in line]

    plain, plain_processor = twin_of(model, planted(family))
    inputs = oracle.encode(plain_processor, meanings[0])
    for reply in replies:
        assert error(torch.tensor(reply.logprobs), oracle.row_logprobs(plain, inputs, reply.token_ids)) < CLOSE


@torch.no_grad()
def test_gemma_4_hears_in_fp16(checkpoint):
    plain, processor = oracle.load_plain(checkpoint("gemma4"))
    inputs = oracle.encode(processor, [user({"type": "audio", "audio": tone(1)}, "What is it?")])
    model, _ = load(checkpoint("gemma4"))
    features = []
    for one, given in ((model, for_model(inputs, model)), (plain, inputs)):
        with one.model.embed_audio.register_forward_hook(lambda _, __, output: features.append(output)):
            one(**given)
    assert error(*features) < CLOSE


def test_sft_has_the_gradient_of_fp32(planted, tmp_path):
    model, tokenizer = load(planted("llama"), 4, lora={})
    plain, _ = twin_of(model, planted("llama"))
    ids = torch.arange(20, 40)[None]
    plain(input_ids=ids, labels=ids).loss.backward()
    settings = {"max_steps": 1, "optim": "sgd", "max_grad_norm": 0.0, "save_strategy": "no", "report_to": "none"}
    args = SFTConfig(
        str(tmp_path), completion_only_loss=True, fp16=True, use_cpu=model.device.type == "cpu", **settings
    )
    # Older releases of transformers would count the first token, which has no loss.
    rows = Dataset.from_dict({"input_ids": ids.tolist(), "completion_mask": [[0] + [1] * 19]})
    found = train_in_fp16(SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer))
    expected = {name: weight.grad for name, weight in plain.named_parameters() if weight.requires_grad}
    assert oracle.relative_error(found, expected) < CLOSE


@torch.no_grad()
def test_a_stored_adapter_and_a_merged_model_do_not_overflow_either(planted, checkpoint, tmp_path, said):
    model, tokenizer = load(planted("llama"), lora={})
    ids = torch.arange(20, 40)[None]
    expected = twin_of(model, planted("llama"))[0](ids).logits
    model.save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    model.save_pretrained_merged(tmp_path / "merged", tokenizer)
    assert any("config says float32" in line for line in said)
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", **{oracle.DTYPE: "auto"})
    for other in (plain, FastModel.from_pretrained(tmp_path / "adapter")[0], model.merge_and_unload()):
        assert error(other(ids.to(other.device)).logits, expected) < CLOSE

    load(checkpoint("llama"), lora={})[0].save_pretrained_merged(tmp_path / "tame", tokenizer)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "tame", **{oracle.DTYPE: "auto"}).dtype == torch.float16


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_other_dtypes_are_left_alone(checkpoint, dtype):
    model, _ = load(checkpoint("gemma3"), dtype=dtype, lora={})
    assert not any(map(is_wide, model.modules())) and "forward" not in vars(model.get_decoder())
