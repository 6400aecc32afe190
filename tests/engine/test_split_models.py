"""A model that a `device_map` spreads over two GPUs: real ones where there are two, and otherwise stand-ins."""

from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
from accelerate.utils import offload
from safetensors import safe_open

from fastmm import FastModel
from fastmm.engine.engine import Engine
from fastmm.engine.generation.kv_cache import KVCache
from fastmm.engine.generation.split_capture import capture_split
from fastmm.engine.scoring import prefix_grad
from fastmm.models.devices import device_of
from fastmm.models.structure import ModelStructure
from fastmm.prompts.builder import PromptBuilder
from fastmm.utils import gpu
from support import gpu_runs, oracle, runs, tiny_models, trainers
from support.conversations import TokensRead
from support.data import image_rows, picture, text_rows, user
from support.gpu_mode import gpu_mode
from support.long_rows import as_if_long
from support.rollouts import FILTERS, sample
from support.runs import make_trainer, one_step, plain_twin, trainable
from support.split_models import ARE_REAL, FIRST, SECOND, device_map, load_split, two_gpus
from support.two_devices import HOST, MixedDevices

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")

SYSTEM = {"role": "system", "content": [{"type": "text", "text": "Answer briefly. " * 6}]}
release = pytest.mark.release
stand_ins_only = pytest.mark.skipif(ARE_REAL, reason="is about the stand-ins, or needs their counts")


def questions():
    meanings = [[SYSTEM, user(picture(seed), question)] for question in ("Who is it?", "Why?") for seed in (0, 1)]
    return [{"prompt": meaning, "number": number} for number, meaning in enumerate(meanings)], meanings


def assert_samples_as_the_plain_model(engine, processor, folder, meanings, limit=4):
    """The plain model is on the host, with no hooks."""
    prompts = [prompt for prompt in map(PromptBuilder(processor).encode, meanings) for _ in range(2)]
    completions = sample(engine, prompts, limit, **FILTERS)
    model = engine.runner.structure.model
    twin, plain_processor = plain_twin(model, folder) if hasattr(model, "peft_config") else oracle.load_plain(folder)
    for row, completion in enumerate(completions):
        with torch.no_grad():
            expected = oracle.row_logprobs(twin, oracle.encode(plain_processor, meanings[row // 2]), completion.tokens)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


class TokensReadWhole(TokensRead):
    """Leaves out decoding, whose steps reach Python only while they are captured and checked."""

    def _count(self, decoder, args, output):
        if output[0].shape[1] > 1:
            super()._count(decoder, args, output)


def slow_notices(said):
    return [line for line in said if "slow" in line or "cannot" in line]


def fused_layers(engine):
    builders = engine.scheduler.fusions.builders
    return [device_of(layer) for layer in engine.runner.structure.decoder.layers if layer in builders]


def trainable_on_the_host(model):
    return {name: weight.cpu() for name, weight in trainable(model).items()}


@pytest.mark.parametrize(
    ("family", "others", "variant"),
    [
        ("qwen3_5", {}, None),
        pytest.param("qwen3_5", {}, "long", marks=release),
        pytest.param("qwen3_vl", {"embed_tokens": SECOND, "lm_head": SECOND}, None, marks=release),
        pytest.param("qwen3_vl", {"norm": FIRST, "visual": SECOND}, "4 bits", marks=[release, stand_ins_only]),
        pytest.param("gemma3", {"layers_1": FIRST}, None, marks=release),
    ],
)
def test_a_step_is_exact_and_reads_each_shared_prefix_once(checkpoint, said, monkeypatch, family, others, variant):
    folder, counters, bits = checkpoint(family), [], 4 if variant == "4 bits" else None

    def counting(*args, **settings):
        trainer = make_trainer(*args, **settings, bf16=False)
        counters.append(TokensReadWhole(trainer))
        return trainer

    monkeypatch.setattr(runs, "make_trainer", counting)
    monkeypatch.setattr(runs, "trainable", trainable_on_the_host)  # where the oracle is
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)  # it would repack the oracle's weights
    with two_gpus() as replays, as_if_long() if variant == "long" else nullcontext() as long_paths:
        places = device_map(folder, FIRST, SECOND, **others)
        checkpointing = "unsloth" if variant == "long" else True
        model, processor = load_split(
            folder, places, bits, finetune_vision_layers=True, use_gradient_checkpointing=checkpointing
        )
        plain = {"quantization_config": model.config.quantization_config, "device_map": "cpu"} if bits else {}
        settings = {"num_generations": 2, "max_completion_length": 3, "generation_kwargs": {"min_new_tokens": 3}}
        step = one_step(folder, *questions(), model=model, processor=processor, plain=plain, **settings)
        engine = step.trainer.fastmm.policy.engine
        assert set(map(device_of, engine.scheduler.fusions.builders)) == {FIRST, SECOND}
    assert step.error < 1e-4 and engine.path == "shared" and not slow_notices(said)
    assert replays[FIRST] and replays[SECOND]
    assert variant != "long" or len(long_paths) == 2  # tiles, and keys on the host

    chains = [engine.prefix_tree.ancestors(prompt) for prompt in step.trainer.fastmm.rollout.prompts]
    assert {len(chain) for chain in chains} == {3}
    own_tokens = {node: len(node) - len(parent) for chain in chains for node, parent in pairwise([*chain, ()])}
    prompts, completions = sum(own_tokens.values()), 8 * 2  # a completion's last token is not read
    # The policy pass uses sampling's prefills, and the reference has its own.
    assert (counters[0].sampling, counters[0].scoring) == (prompts, completions + prompts + completions)


@pytest.mark.parametrize(
    ("family", "others"),
    [
        ("qwen3_vl", {}),
        *(pytest.param(family, {}, marks=release) for family in ("qwen3_5", "gemma3", "gemma4", "llava")),
        pytest.param("qwen3_5", {"layers_0": SECOND, "layers_1": FIRST, "norm": FIRST}, marks=release),
    ],
)
def test_sampling_replays_graphs_of_fused_layers_on_both_devices(checkpoint, said, family, others):
    folder, meanings = checkpoint(family), image_rows(1, 0)[1]
    with two_gpus() as replays:
        model, processor = load_split(folder, device_map(folder, FIRST, SECOND, **others))
        engine = Engine(model)
        assert_samples_as_the_plain_model(engine, processor, folder, meanings)
        graphs = dict(engine.scheduler.batch.graphs._replays)
        runs.nudge(model, 2)
        assert_samples_as_the_plain_model(engine, processor, folder, meanings)
        assert engine.path == "shared" and engine.scheduler.batch.graphs.enabled and not slow_notices(said)
        assert engine.scheduler.batch.graphs._replays == graphs and replays[FIRST] and replays[SECOND]
        if family.startswith("qwen"):
            assert fused_layers(engine) == engine.runner.structure.placement.layers


def test_a_step_is_cut_only_where_it_changes_device_and_a_tensor_crosses_once():
    with two_gpus() as replays:
        x, result = torch.ones(3, device=FIRST), torch.zeros(3, device=FIRST)

        def step():
            doubled = 2 * x
            total = doubled.to(SECOND) * 10 + doubled.to(SECOND)
            doubled += 1
            result.copy_(total + doubled.to(SECOND))

        step()
        replay = capture_split(step, {one: gpu.GraphPool(one) for one in (FIRST, SECOND)})
        x.fill_(5)
        replay()
        assert result.tolist() == [10 * 10 + 10 + 11] * 3
    assert replays == {FIRST: 2, SECOND: 2} and replay.nbytes == 2 * x.nbytes


@pytest.mark.parametrize("place", ["cpu", pytest.param("disk", marks=release)])
def test_offloaded_weights_get_one_notice_and_the_other_layers_stay_fused(
    checkpoint, said, tmp_path, monkeypatch, place
):
    monkeypatch.setattr(offload, "safe_open", lambda file, framework, device: safe_open(file, framework))  # no `cpu:0`
    folder = checkpoint("llama")
    with two_gpus() as replays:
        places = device_map(folder, FIRST, FIRST, layers_0=place, embed_tokens=place)
        options = {"dtype": torch.float32, "load_in_4bit": False, "offload_folder": tmp_path}
        model, tokenizer = FastModel.from_pretrained(folder, device_map=places, **options)
        placement, engine = ModelStructure(model).placement, Engine(model)
        assert placement.is_offloaded and not placement.is_split
        assert [placement.input, *placement.layers, placement.head] == [FIRST] * 4
        for _ in range(2):
            assert_samples_as_the_plain_model(engine, tokenizer, folder, text_rows(2)[1])
        assert fused_layers(engine) == [FIRST] and not replays
    assert ["on the host or on disk" in line for line in slow_notices(said)] == [True]


@release
@pytest.mark.slow
def test_a_4_bit_run_in_fp16_goes_through_the_kernels_on_both_devices(tmp_path):
    folder = tiny_models.with_layers("qwen3_5", 2, tmp_path)
    with nullcontext() if ARE_REAL else gpu_mode(two=True) as device:
        load = partial(FastModel.from_pretrained, device_map=device_map(folder, FIRST, SECOND))
        with patch.object(FastModel, "from_pretrained", load):
            gpu_runs.run(folder, gpu_runs.Case("LoRA", 4, False), torch.float16)
    for one in () if ARE_REAL else (FIRST, SECOND):
        assert device.replays_on[one] and device.launches_on[one, "product_kernel"]
        assert device.launches_on[one, "gate_backward_kernel"]


@release
@pytest.mark.parametrize("lora", [{}, {"modules_to_save": ["lm_head"]}, {"use_dora": True}], ids=str)
def test_a_run_that_saves_and_resumes_learns_what_it_does_on_one_device(checkpoint, tmp_path, lora):
    folder, rows = checkpoint("qwen3_vl"), questions()[0]

    def trained(first, second, resume=None):
        settings = {"max_steps": 2, "learning_rate": 0.1, "max_grad_norm": 0.1, "num_generations": 2, "bf16": False}
        settings |= {"save_strategy": "steps", "save_steps": 1, "output_dir": tmp_path / str(second.index)}
        trainer = make_trainer(*load_split(folder, device_map(folder, first, second), **lora), rows, **settings)
        before = trainable_on_the_host(trainer.model)
        trainer.train(resume_from_checkpoint=resume)
        return {name: weight - before[name] for name, weight in trainable_on_the_host(trainer.model).items()}

    with two_gpus():
        expected = trained(FIRST, FIRST)
        assert oracle.relative_error(trained(FIRST, SECOND), expected) < 1e-4
        assert oracle.relative_error(trained(FIRST, SECOND, str(tmp_path / "1" / "checkpoint-1")), expected) < 1e-4


@release
@pytest.mark.parametrize("method", ["sft", "dpo", "kto", "rloo", "hint"])
def test_each_trainer_learns_what_it_does_on_one_device(checkpoint, method):
    folder, rows = checkpoint("qwen3_vl"), trainers.answered(method, questions()[0])

    def trained(second):
        head = FIRST if method == "hint" else second  # TRL's distillation leaves its loss on the head's device
        parts = load_split(folder, device_map(folder, FIRST, second, lm_head=head))
        trainer = trainers.make_trainer(method, *parts, rows, folder=folder, max_steps=1, bf16=False)
        before = trainable_on_the_host(trainer.model)
        trainer.train()
        assert trainer.fastmm.policy.path == "shared"
        return {name: weight - before[name] for name, weight in trainable_on_the_host(trainer.model).items()}

    with two_gpus():
        assert oracle.relative_error(trained(SECOND), trained(FIRST)) < 1e-4


@release
@pytest.mark.parametrize("tuning", ["full", "an adapter on the head"])
def test_weights_outside_the_layers_get_the_exact_update(checkpoint, monkeypatch, tuning):
    monkeypatch.setattr(runs, "trainable", trainable_on_the_host)
    monkeypatch.setattr(prefix_grad, "LARGE_WEIGHT", 1)
    folder = checkpoint("qwen3_vl")
    with two_gpus() as replays:
        places = device_map(folder, FIRST, SECOND, norm=FIRST)
        if tuning == "full":
            options = {"dtype": torch.float32, "full_finetuning": True}
            model, processor = FastModel.from_pretrained(folder, device_map=places, **options)
        else:
            model, processor = load_split(folder, places, target_modules=["q_proj", "lm_head"])
        step = one_step(folder, *questions(), model=model, processor=processor, num_generations=2, bf16=False)
    assert step.error < 1e-4 and step.trainer.fastmm.policy.path == "shared" and replays[SECOND]


@stand_ins_only
def test_the_stand_ins_refuse_what_cuda_refuses():
    with gpu_mode(triton=False, two=True):
        first, second, host = (torch.ones(2, device=device) for device in (FIRST, SECOND, HOST))
        for other in (second, host, second.sum()):
            with pytest.raises(MixedDevices):
                first + other
        assert (first[torch.tensor([1])] * host.sum()).device == FIRST

        first.requires_grad_().to(SECOND).square().sum().backward()
        assert first.grad.device == FIRST
        for work in (lambda: second + 1, lambda: second.to(FIRST)):
            with pytest.raises(MixedDevices, match="A graph of cpu:0 holds"):
                gpu.GraphPool(FIRST).capture(work)


@stand_ins_only
def test_a_table_that_is_left_on_the_first_device_is_caught(checkpoint, monkeypatch):
    monkeypatch.setattr(KVCache, "_views_on", lambda cache, device: cache._views)
    folder = checkpoint("llama")
    with gpu_mode(triton=False, two=True), pytest.raises(MixedDevices, match="cpu:0 and cpu:1"):
        model, tokenizer = load_split(folder, device_map(folder, FIRST, SECOND))
        assert_samples_as_the_plain_model(Engine(model), tokenizer, folder, text_rows(1)[1])
