"""Decoding by CUDA graphs, on a stand-in for a GPU and on a real one."""

import peft
import pytest
import torch

from fastmm.engine.generation import kv_cache, split_capture
from fastmm.engine.generation.batch_shape import BatchShape
from fastmm.engine.generation.cuda_graph import CudaGraphs
from fastmm.engine.generation.fusion import decode_weights
from fastmm.engine.generation.kv_cache import KVCache
from fastmm.engine.generation.running_batch import RunningBatch
from fastmm.engine.prefill.prefill import prefill
from fastmm.kernels.decode_attention import attend
from support.gpu_mode import gpu_mode
from support.rollouts import FILTERS, VISION, assert_sampled_from_the_policy, prepared, sample, tokens
from support.runs import load, nudge


@pytest.mark.every_family
@pytest.mark.parametrize("family", [*VISION, "softcapped", "convolutional"])
def test_graphs_are_captured_once_for_each_bucket_and_kept_while_the_weights_change(checkpoint, said, family):
    engine, prompts = prepared(checkpoint(family), family)
    expected = sample(engine, prompts, limit=26, **FILTERS)
    with gpu_mode(triton=False) as device:
        assert tokens(sample(engine, prompts, limit=26, **FILTERS)) == tokens(expected)
        graphs = engine.scheduler.batch.graphs
        assert graphs.enabled and device.replays >= 16 and device.captures == len(graphs) == 4, said

        nudge(engine.runner.structure.model, 2)
        later = sample(engine, prompts[::-1], limit=26, seed=1, **FILTERS)
        assert engine.scheduler.batch.graphs is graphs and device.captures == len(graphs) == 4
    assert_sampled_from_the_policy(engine, prompts[::-1], later)


def test_the_host_waits_once_in_eight_steps(checkpoint):
    engine, prompts = prepared(checkpoint("llama"), "llama")
    waits = []
    with gpu_mode(triton=False) as device:
        sample(engine, prompts, 9, ends=0)
        for limit in (9, 33):
            with device.watching() as work:
                sample(engine, prompts, limit, ends=0)
            waits.append(len(work.waits))
    assert waits[1] - waits[0] == 3


def test_a_cache_that_has_grown_is_captured_again_and_then_kept(checkpoint, monkeypatch):
    monkeypatch.setattr(kv_cache, "GPU_FIRST_CAPACITY", 8)
    engine, prompts = prepared(checkpoint("llama"), "llama")
    with gpu_mode(triton=False) as device:
        for _ in range(2):
            done = sample(engine, prompts, ends=0)
            assert device.captures == 3 * 4  # for 8, 16 and 32 positions, and 8, 4, 2 and 1 rows
    assert_sampled_from_the_policy(engine, prompts, done)


def test_a_batch_that_would_crowd_training_is_not_kept(checkpoint):
    engine, prompts = prepared(checkpoint("llama"), "llama")
    with gpu_mode(triton=False, free=4 << 20, total=9 << 20):
        sample(engine, prompts, limit=3)
    assert engine.scheduler.batch is None


def test_a_change_that_only_the_models_python_knows_of_is_not_missed(checkpoint):
    model, _ = load(checkpoint("softcapped"))
    engine, prompts = prepared(checkpoint("softcapped"), "softcapped", model)
    with gpu_mode(triton=False) as device:
        sample(engine, prompts, limit=5, ends=0)
        model.config.final_logit_softcapping /= 4
        found = sample(engine, prompts, limit=5, ends=0)
        assert device.captures == 2 * 4 and engine.scheduler.batch.graphs.enabled
    assert tokens(found) == tokens(sample(engine, prompts, limit=5, ends=0))


@pytest.mark.parametrize("reason", ["synchronizing", "differs"])
def test_a_graph_that_fails_its_check_is_dropped_with_one_notice(checkpoint, said, reason):
    engine, prompts = prepared(checkpoint("qwen3_5"), "qwen3_5")
    expected = sample(engine, prompts, **FILTERS)
    with gpu_mode(triton=False) as device, pytest.MonkeyPatch.context() as patch:
        if reason == "differs":
            patch.setattr(device, "replay", lambda recorded: None)
        else:
            step = RunningBatch.step
            patch.setattr(RunningBatch, "step", lambda batch: (step(batch), batch.cache.lengths.sum().item()))
        assert tokens(sample(engine, prompts, **FILTERS)) == tokens(expected)
    assert [reason in line for line in said if "CUDA graphs" in line] == [True]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", ["llama", "qwen3_vl", "qwen3_5"])
def test_real_graphs_sample_what_the_eager_loop_does(checkpoint, said, family):
    engine, prompts = prepared(checkpoint(family), family)
    found = sample(engine, prompts, limit=80, ends=0, **FILTERS)
    assert engine.scheduler.batch.graphs.enabled, said
    engine.scheduler.release()
    engine.scheduler.uses_graphs = False
    assert tokens(found) == tokens(sample(engine, prompts, limit=80, ends=0, **FILTERS))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_a_real_step_that_is_cut_as_a_split_models_is_samples_the_same(checkpoint, said, monkeypatch, family):
    """One card is enough for all but the copies' ordering: each layer's input is sent to the device that it is on."""
    engine, prompts = prepared(checkpoint(family), family)
    expected = sample(engine, prompts, limit=40, ends=0, **FILTERS)
    engine.scheduler.release()
    dispatch = split_capture._Cutter.__torch_dispatch__

    def crossing(cutter, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.clone.default and args[0].is_floating_point() and args[0].ndim == 3:
            return cutter._moved(args[0], {"device": args[0].device})
        return dispatch(cutter, operator, types, args, kwargs)

    monkeypatch.setattr(split_capture._Cutter, "__torch_dispatch__", crossing)
    monkeypatch.setattr(CudaGraphs, "_record", lambda graphs, work: split_capture.capture_split(work, graphs._pools))
    layers = engine.runner.structure.decoder.layers
    for layer in layers:
        layer.register_forward_pre_hook(lambda _, args: (args[0].clone(), *args[1:]))
    assert tokens(sample(engine, prompts, limit=40, ends=0, **FILTERS)) == tokens(expected)
    graphs = engine.scheduler.batch.graphs
    assert graphs.enabled and all(len(replay.pieces) > 2 * len(layers) for replay in graphs._replays.values()), said


def test_a_tensor_that_the_model_drops_outlives_the_graphs_that_read_it(checkpoint):
    engine, prompts = prepared(checkpoint("llama"), "llama")
    gain = [torch.ones(())]
    engine.runner.structure.decoder.norm.register_forward_hook(lambda _, __, output: output * gain[0])
    with gpu_mode(triton=False) as device:
        sample(engine, prompts, limit=4, ends=0)
        gain[0] = torch.full((), 2.0)
        assert_sampled_from_the_policy(engine, prompts, sample(engine, prompts, limit=4, ends=0))
    assert device.captures == 2 * 4


def test_a_graph_casts_a_trained_weight_itself_although_autocast_has_cached_a_cast(checkpoint, monkeypatch):
    monkeypatch.setattr(decode_weights, "_head_stacks", lambda structure: [])  # so that autocast serves the head
    model, _ = load(checkpoint("llama"), modules_to_save=["lm_head"])
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)  # as accelerate wraps it
    engine, prompts = prepared(checkpoint("llama"), "llama", model)
    with gpu_mode(triton=False) as device:
        for step in range(3):
            nudge(model, step)
            with torch.autocast("cpu", torch.bfloat16):
                sample(engine, prompts, limit=4, ends=0)
    assert device.captures == 4 and engine.scheduler.batch.graphs.enabled


def test_the_graphs_pool_counts_as_memory_that_the_batch_holds(checkpoint):
    engine, prompts = prepared(checkpoint("llama"), "llama")
    with gpu_mode(triton=False) as device:
        sample(engine, prompts, limit=4, ends=0)
        batch, (pool,) = engine.scheduler.batch, device.pools
        assert batch.nbytes - batch.cache.nbytes - batch.weights.nbytes == pool.nbytes > 0


def test_six_rows_in_a_bucket_of_eight_keep_the_triton_attention(checkpoint, said):
    engine, prompts = prepared(checkpoint("llama"), "llama")
    attend.chosen.clear()
    with torch.no_grad(), gpu_mode():
        prefix = prefill(engine.runner, prompts[0])
        cache = KVCache(engine.runner, BatchShape.for_all({prompts[0]: 8}, 4, 8, engine.runner.device), prefix)
        cache.add(prompts[0], prefix, 6)
        cache.prepare([0] * 6, 1, 8)
        with engine.runner.dispatcher.dispatching(cache):
            cache.step(torch.arange(8))
    assert set(attend.chosen.values()) == {"Triton"} and not said


def test_a_kept_batch_follows_what_changes_between_calls(checkpoint):
    model, _ = load(checkpoint("llama"))
    model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    engine, prompts = prepared(checkpoint("llama"), "llama", model)
    mlp = engine.runner.structure.decoder.layers[0].mlp

    def check(**settings):
        done = sample(engine, prompts[:2], limit=4, ends=0, **settings)
        assert engine.scheduler.batch.graphs.enabled
        assert_sampled_from_the_policy(engine, prompts[:2], done)
        return tokens(done)

    with gpu_mode(triton=False):
        with torch.inference_mode():
            sample(engine, prompts[:2], limit=4, ends=0)
        sampled, greedy = check(), check(do_sample=False)
        assert sampled[0] != sampled[1] and greedy[0] == greedy[1]
        check()
        with model.disable_adapter():
            check()
        for change in (model.merge_adapter, model.unmerge_adapter, lambda: model.set_adapter("second")):
            change()
            check()
        own_forward = mlp.forward
        mlp.forward = lambda x: 2 * own_forward(x)
        check()
