"""The decode loop: its cache, its batch, its CUDA graphs and its merged weights."""

from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from fastmm import FastModel
from fastmm.engine.engine import Engine, ScoringBatch
from fastmm.engine.generation import decode_loop, kv_cache, merged_weights, scheduler
from fastmm.engine.generation.sampling_params import SamplingParams
from fastmm.models import memory
from fastmm.prompts.builder import PromptBuilder
from support import oracle
from support.data import image_rows, text_rows
from support.runs import load, nudge, spy

VISION = ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "llava", "gemma3", "smolvlm"]
FILTERS = {"top_k": 50, "top_p": 0.95, "min_p": 0.01, "repetition_penalty": 1.2, "min_new_tokens": 2}


def prepared(folder, family, model=None):
    """An engine on a trained adapter, and three groups of rows."""
    loaded, processor = load(folder)
    nudge(model := model or loaded, 1)
    meanings = (image_rows(2, 0, 1) if family in VISION else text_rows(3))[1]
    prompts = [PromptBuilder(processor).encode(meaning) for meaning in meanings]
    return Engine(model), [prompt for prompt, rows in zip(prompts, (3, 2, 3), strict=True) for _ in range(rows)]


def sample(engine, prompts, limit=20, ends=12, seed=0, **options):
    torch.manual_seed(seed)
    never = tuple(engine.runner.structure.never_sampled)
    return engine.generate(prompts, SamplingParams(limit, tuple(range(ends)), 0, suppress_tokens=never, **options))


def tokens(completions):
    return [completion.tokens for completion in completions]


@pytest.fixture(scope="module")
def gemma(checkpoint):
    return prepared(checkpoint("gemma3"), "gemma3")


@settings(max_examples=10)
@given(
    interval=st.integers(2, 9), block=st.integers(1, 40), budget=st.sampled_from([0, 2e5, 1e9]), seed=st.integers(0, 9)
)
def test_a_seed_gives_the_same_tokens_however_the_work_is_divided(gemma, interval, block, budget, seed):
    expected = sample(*gemma, limit=40, seed=seed, **FILTERS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(decode_loop.SYNC_INTERVAL, "cpu", interval)
        patch.setattr(kv_cache, "BLOCK", block)
        patch.setattr(memory, "decode_budget", lambda device: budget)
        assert tokens(sample(*gemma, limit=40, seed=seed, **FILTERS)) == tokens(expected)


@pytest.mark.parametrize(("budget", "batches"), [(0, [3, 2, 3]), (1e9, [8])])
def test_prompts_decode_together_within_the_memory_budget(gemma, monkeypatch, budget, batches):
    sizes = []
    monkeypatch.setattr(memory, "decode_budget", lambda device: budget)
    spy(monkeypatch, decode_loop.DecodeLoop, "completions", lambda self: sizes.append(len(self._sequences)))
    sample(*gemma)
    assert sizes == batches


def test_the_cache_holds_each_prompt_once_grows_in_blocks_and_loses_finished_rows(checkpoint, monkeypatch):
    engine, prompts = prepared(checkpoint("llama"), "llama")
    sample(engine, prompts, limit=2)
    shapes = []

    def see(self, _):
        layer = next(iter(self._attention.values()))
        shapes.append((len(layer.prompt_keys), len(layer.keys), layer.keys.shape[2]))

    spy(monkeypatch, kv_cache.KVCache, "step", see)
    lengths = [len(row) for row in tokens(sample(engine, prompts, limit=20_000, ends=3, min_new_tokens=2))]
    assert shapes[0] == (3, 8, 64) and shapes[-1][:2] == (1, 1) and 64 < shapes[-1][2] < max(lengths) + 65
    assert sum(rows for _, rows, _ in shapes) == sum(lengths) - len(lengths)


def test_the_host_syncs_once_in_each_interval(gemma, monkeypatch):
    syncs = []
    monkeypatch.setitem(decode_loop.SYNC_INTERVAL, "cpu", 8)
    spy(monkeypatch, decode_loop.DecodeLoop, "_sync", lambda _, count: syncs.append(count))
    sample(*gemma, ends=0)
    assert syncs == [8, 8, 4]


class Waits(TorchDispatchMode):
    """Fails on each operation that would make the host wait for a GPU."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_index = function is torch.ops.aten.index.Tensor and all(
            at is None or at.dtype == torch.long for at in args[1]
        )
        assert is_index or not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags}, (
            function
        )
        return function(*args, **kwargs or {})


def as_a_graph(step):
    """What a CUDA graph does, on a CPU: the same operations on the same tensors, with no Python in between."""
    with Waits():
        step()
    as_a_graph.captures += 1
    return make_fx(lambda: step())()


@pytest.mark.parametrize("family", [*VISION, "softcapped", "convolutional"])
def test_a_step_waits_for_nothing_and_its_graph_can_be_replayed(checkpoint, monkeypatch, said, family):
    monkeypatch.setitem(decode_loop.SYNC_INTERVAL, "cpu", 4)
    monkeypatch.setattr(kv_cache, "BLOCK", 8)
    monkeypatch.setattr(scheduler, "EAGER_TOKENS", 0)  # capture from the first token, while all the rows are there
    monkeypatch.setattr(merged_weights, "_prepacks", lambda *_: False)  # as on a GPU
    engine, prompts = prepared(checkpoint(family), family)
    expected = sample(engine, prompts, limit=16, **FILTERS)
    engine.scheduler.graphs._capture, as_a_graph.captures = as_a_graph, 0
    found = sample(engine, prompts, limit=16, **FILTERS)
    assert engine.scheduler.graphs.enabled and 2 <= as_a_graph.captures <= 4, said
    assert tokens(found) == tokens(expected)
    assert [row.logprobs for row in found] == [pytest.approx(row.logprobs, abs=1e-4) for row in expected]


def test_capture_begins_after_the_eager_tokens_and_goes_on_from_them(checkpoint, monkeypatch):
    monkeypatch.setitem(decode_loop.SYNC_INTERVAL, "cpu", 8)
    monkeypatch.setattr(merged_weights, "_prepacks", lambda *_: False)
    engine, prompts = prepared(checkpoint("qwen3_5"), "qwen3_5")
    expected = sample(engine, prompts, ends=1)
    engine.scheduler.graphs._capture, as_a_graph.captures = as_a_graph, 0
    sample(engine, prompts, ends=250)
    assert as_a_graph.captures == 0
    assert tokens(sample(engine, prompts, ends=1)) == tokens(expected)
    assert engine.scheduler.graphs.enabled and as_a_graph.captures == 1


@pytest.mark.parametrize("family", ["llama", "qwen2_5_vl", "qwen3_5", "gemma3"])
def test_a_step_traces_with_no_graph_break(checkpoint, monkeypatch, family):
    monkeypatch.setattr(merged_weights, "_prepacks", lambda *_: False)
    engine, prompts = prepared(checkpoint(family), family)
    expected, graphs = sample(engine, prompts, limit=16, ends=0, **FILTERS), []
    torch.compiler.reset()
    compiled = torch.compile(
        decode_loop.DecodeLoop.step, fullgraph=True, backend=lambda graph, _: (graphs.append(graph), graph)[1]
    )
    monkeypatch.setattr(decode_loop.DecodeLoop, "step", compiled)
    assert tokens(sample(engine, prompts, limit=16, ends=0, **FILTERS)) == tokens(expected)
    assert 1 <= len(graphs) <= 2  # the first step finds Python state that the later ones have filled


def fails(step):
    step()
    raise RuntimeError("called a synchronizing CUDA operation")


@pytest.mark.parametrize(("capture", "reason"), [(fails, "synchronizing"), (lambda step: lambda: None, "differs")])
def test_a_graph_that_fails_its_check_is_dropped_with_one_notice(checkpoint, said, capture, reason):
    engine, prompts = prepared(checkpoint("qwen3_5"), "qwen3_5")
    expected = sample(engine, prompts, **FILTERS)
    engine.scheduler.graphs._capture = capture
    assert tokens(sample(engine, prompts, **FILTERS)) == tokens(expected)
    assert [reason in line for line in said if "CUDA graphs" in line] == [True]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", ["llama", "qwen3_vl", "qwen3_5"])
def test_cuda_graphs_sample_what_the_eager_loop_does(checkpoint, said, family):
    engine, prompts = prepared(checkpoint(family), family)
    found = sample(engine, prompts, limit=80, ends=0, **FILTERS)
    assert engine.scheduler.graphs.enabled, said
    engine.scheduler.graphs._capture = None
    assert tokens(found) == tokens(sample(engine, prompts, limit=80, ends=0, **FILTERS))


@pytest.mark.parametrize("bits", [None, 4, 8])
@pytest.mark.parametrize("fits", [True, False])
def test_merged_weights_sample_the_policy_and_leave_it_bit_identical(checkpoint, monkeypatch, bits, fits):
    options = {"dtype": torch.float32, "load_in_4bit": bits == 4, "load_in_8bit": bits == 8}
    model = FastModel.get_peft_model(FastModel.from_pretrained(checkpoint("qwen2_5_vl"), **options)[0])
    engine, prompts = prepared(checkpoint("qwen2_5_vl"), "qwen2_5_vl", model)
    monkeypatch.setitem(memory.CPU_ALLOWANCE, "weights", 1 << 30 if fits else 1000)
    before, calls = [weight.clone() for weight in model.parameters()], Counter()
    spy(
        monkeypatch, merged_weights.MergedProjection, "multiply", lambda product, _: calls.update([len(product.layers)])
    )
    done = sample(engine, prompts, ends=0)
    assert (calls[3], calls[2]) == ((2 * 19, 2 * 19) if fits else (0, 0))  # two layers, and 19 steps
    assert all(map(torch.equal, model.parameters(), before))
    scores = engine.score(ScoringBatch(prompts, torch.tensor(tokens(done)), [20] * 8))
    torch.testing.assert_close(scores.logprobs, torch.tensor([row.logprobs for row in done]), atol=1e-4, rtol=0)
    torch.testing.assert_close(scores.entropy, torch.tensor([row.entropies for row in done]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("short", [True, False])
def test_weights_are_merged_only_for_answers_that_turn_out_long(gemma, monkeypatch, short):
    (engine, prompts), calls = gemma, Counter()
    spy(monkeypatch, merged_weights.MergedProjection, "__init__", lambda *_: calls.update(["copies"]))
    spy(monkeypatch, merged_weights.MergedProjection, "multiply", lambda product, _: calls.update([product]))
    done = sample(engine, prompts, ends=250 if short else 1)
    longest = max(map(len, tokens(done)))
    assert longest < scheduler.EAGER_TOKENS if short else longest == 20
    assert bool(calls.pop("copies", 0)) != short and set(calls.values()) == (
        set() if short else {20 - scheduler.EAGER_TOKENS}
    )
    monkeypatch.setitem(memory.CPU_ALLOWANCE, "weights", 0)
    assert tokens(sample(engine, prompts, ends=250 if short else 1)) == tokens(done)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_update_smaller_than_a_16_bit_step_survives_merging(dtype):
    torch.manual_seed(0)
    base, update = torch.randn(500, 500).to(dtype), torch.finfo(dtype).eps / 100
    exact = base.float() + update * base.float().abs()
    assert torch.equal(exact.to(dtype), base) and torch.equal(
        merged_weights.stochastic_round(base.float(), dtype), base
    )
    kept = (merged_weights.stochastic_round(exact, dtype).double() - base).sum() / (exact.double() - base).sum()
    assert float(kept) == pytest.approx(1, abs=0.1)


def test_whole_rollouts_follow_the_models_distribution(checkpoint):
    model, tokenizer = oracle.load_plain(checkpoint("llama"))
    meaning, draws, allowed = text_rows(1)[1][0], 4000, [5, 6, 7]
    never = tuple(token for token in range(model.config.vocab_size) if token not in allowed)
    torch.manual_seed(0)
    done = Engine(model).generate(
        [PromptBuilder(tokenizer).encode(meaning)] * draws,
        SamplingParams(2, (), 0, temperature=0.7, suppress_tokens=never),
    )
    counts, inputs = Counter(map(tuple, tokens(done))), oracle.encode(tokenizer, meaning)
    with torch.no_grad():
        logprobs = torch.stack(
            [torch.stack([oracle.row_logprobs(model, inputs, [a, b], 0.7) for b in allowed]) for a in allowed]
        )
    expected = logprobs[:, :1, 0].softmax(0) * logprobs[:, :, 1].softmax(1)
    share = torch.tensor([[counts[a, b] for b in allowed] for a in allowed]) / draws
    assert ((share - expected).abs() <= 4 * (expected * (1 - expected) / draws).sqrt()).all()
