"""The scheduler: slots, refill, the cache's growth, and running out of memory."""

import re
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastmm.engine import parity_check
from fastmm.engine.engine import Engine
from fastmm.engine.generation import batch_shape, kv_cache, scheduler
from fastmm.engine.generation.running_batch import RunningBatch
from fastmm.engine.generation.sampling_params import SamplingParams
from fastmm.engine.memory import decode_budget
from fastmm.prompts.builder import PromptBuilder
from fastmm.prompts.prompt import Continuation, Prompt
from fastmm.utils import memory
from support import oracle
from support.data import text_rows
from support.gpu_mode import gpu_mode
from support.rollouts import FILTERS, assert_sampled_from_the_policy, prepared, sample, tokens
from support.runs import spy


@pytest.fixture(scope="module")
def gemma(checkpoint):
    return prepared(checkpoint("gemma3"), "gemma3")


@pytest.fixture(scope="module")
def hybrid(checkpoint):
    return prepared(checkpoint("qwen3_5"), "qwen3_5")


@pytest.mark.parametrize("family", ["gemma", "hybrid"])
def test_a_rows_tokens_depend_neither_on_its_slot_nor_on_its_neighbours(request, family):
    engine, prompts = request.getfixturevalue(family)

    @settings(max_examples=8)
    @given(
        interval=st.integers(1, 9),
        capacity=st.integers(1, 40),
        slots=st.integers(1, 8),
        budget=st.sampled_from([0, 3e5, 1e9]),
        padding=st.sampled_from([-1000, 2048]),  # a buffer for each prompt, or one for all
        on_gpu=st.booleans(),
        seed=st.integers(0, 9),
    )
    def check(interval, capacity, slots, budget, padding, on_gpu, seed):
        expected = sample(engine, prompts, limit=30, seed=seed, **FILTERS)
        with pytest.MonkeyPatch.context() as patch, gpu_mode(triton=False) if on_gpu else nullcontext():
            for prefix in ("", "GPU_"):
                patch.setattr(scheduler, f"{prefix}SYNC_INTERVAL", interval)
                patch.setattr(kv_cache, f"{prefix}FIRST_CAPACITY", capacity)
            patch.setattr(memory, "decode_budget", lambda device: budget)
            patch.setattr(decode_budget, "FIRST_LENGTH", capacity)
            patch.setattr(batch_shape, "FREE_PADDING", padding)
            patch.setattr(engine.scheduler, "max_slots", slots)
            found = sample(engine, prompts, limit=30, seed=seed, **FILTERS)
        engine.scheduler.release()
        assert tokens(found) == tokens(expected)
        assert_sampled_from_the_policy(engine, prompts, found)

    check()


def test_a_finished_row_gives_its_slot_to_a_waiting_one_and_each_prompt_is_prefilled_once(gemma, monkeypatch):
    (engine, prompts), widths, prefills = gemma, [], []
    monkeypatch.setattr(engine.scheduler, "max_slots", 4)
    spy(monkeypatch, RunningBatch, "step", lambda batch: widths.append(len(batch.sequences)))
    spy(monkeypatch, engine.prefix_tree, "prefill", lambda prompt, _: prefills.append(prompt))
    prompts = prompts * 2  # a prompt's rows need not stand together
    lengths = list(map(len, tokens(sample(engine, prompts, limit=60))))
    assert len(prefills) == len(set(prefills)) == 3
    assert widths == sorted(widths, reverse=True) and widths[0] == 4
    assert sum(widths) == sum(lengths) - len(lengths)


@pytest.mark.parametrize(("budget", "rows"), [(0, 3), (1e9, 8)])
def test_as_many_groups_decode_together_as_fit_in_memory(gemma, monkeypatch, budget, rows):
    sizes = []
    monkeypatch.setattr(memory, "decode_budget", lambda device: budget)
    spy(monkeypatch, RunningBatch, "step", lambda batch: sizes.append(len(batch.sequences)))
    sample(*gemma, ends=0)
    assert set(sizes) <= {2, rows} and max(sizes) == rows


@pytest.mark.parametrize(("family", "on_gpu"), [("gemma", False), ("hybrid", False), ("gemma", True)])
def test_rows_that_outgrow_memory_are_swapped_out_and_no_token_changes_or_is_read_twice(
    request, monkeypatch, family, on_gpu
):
    engine, prompts = request.getfixturevalue(family)
    expected = sample(engine, prompts, limit=70, ends=3, **FILTERS)
    lengths, shapes, widths, swapped = list(map(len, tokens(expected))), [], [], []

    def tight(runner, example):
        """Room for the prompts and 160 tokens of rows. So all 8 start, and not 3 fit at their limit."""
        size = replace(own(runner, example).size, per_row=0, vocabulary=0, in_windows=0)
        budget = decode_budget.DecodeBudget(size, 0, keepable=0)
        wanted = batch_shape.BatchShape.for_all(Counter(prompts), 70, 8, runner.device)
        return replace(budget, nbytes=budget.prompt_bytes(wanted) + 160 * size.per_token)

    own = scheduler.decode_budget
    monkeypatch.setattr(scheduler, "decode_budget", tight)
    monkeypatch.setattr(decode_budget.DecodeBudget, "first_shape", lambda _, shape: replace(shape, completion_length=8))
    spy(monkeypatch, RunningBatch, "resize", lambda _, shape: shapes.append((shape.slots, shape.completion_length)))
    spy(monkeypatch, RunningBatch, "decode", lambda batch, steps: widths.append(len(batch.sequences) * steps))
    spy(monkeypatch, engine.scheduler, "_swap_in", swapped.append)
    with gpu_mode(triton=False) if on_gpu else nullcontext():
        found = sample(engine, prompts, limit=70, ends=3, **FILTERS)
    assert tokens(found) == tokens(expected) and swapped and engine.scheduler.batch is None
    assert_sampled_from_the_policy(engine, prompts, found)
    assert shapes[0][1] == 16 and all(slots * length <= 160 or slots == 1 for slots, length in shapes)
    overrun = len(lengths) * scheduler.GPU_SYNC_INTERVAL * (on_gpu or torch.cuda.is_available())  # until it next waits
    assert 0 <= sum(widths) - (sum(lengths) - len(lengths)) <= overrun


def test_the_cache_holds_each_prompt_once_and_grows_only_as_rows_and_windows_need(checkpoint, monkeypatch):
    engine, prompts = prepared(checkpoint("softcapped"), "softcapped")
    shapes = []

    def see(batch):
        (buffer,) = batch.cache._buffers
        shapes.append(
            {(len(buffer.layers[layer][0]), own["keys"].shape[2]) for layer, own in batch.cache._attention.items()}
        )

    spy(monkeypatch, RunningBatch, "step", see)
    longest = max(map(len, tokens(sample(engine, prompts, limit=20_000, ends=3))))
    assert 128 < longest <= 512
    assert shapes[0] == {(3, 64)} and shapes[-1] == {(3, 64), (3, 256 if longest <= 257 else 512)}
    assert engine.scheduler.batch is None


@pytest.mark.parametrize("where", ["step", "__init__"])
def test_running_out_of_memory_lowers_the_slots_and_changes_no_token(checkpoint, monkeypatch, said, where):
    engine, prompts = prepared(checkpoint("llama"), "llama")
    expected = sample(engine, prompts, limit=40)

    def run_out(batch, *args):
        cache = args[1] if args else batch.cache
        if cache.shape.slots > 2 and (args or len(batch.sequences[0].tokens) > 9):
            raise torch.OutOfMemoryError

    spy(monkeypatch, RunningBatch, where, run_out)
    assert tokens(sample(engine, prompts, limit=40)) == tokens(expected)
    assert re.search("at most [12] rows", said[-1])


@pytest.mark.parametrize(("failures", "expected"), [(1, [4, 8, 8, 8, 8]), (99, [4, 4, 4, 4, 4])])
def test_the_slots_come_back_after_running_out_of_memory(checkpoint, monkeypatch, failures, expected):
    engine, prompts = prepared(checkpoint("llama"), "llama")
    failed, slots = [], []

    def run_out(batch, runner, cache, sampler):
        if cache.shape.slots > 4 and len(failed) < failures:
            failed.append(len(slots))
            raise torch.OutOfMemoryError
        slots.append(cache.shape.slots)

    spy(monkeypatch, RunningBatch, "__init__", run_out)
    for _ in expected:
        sample(engine, prompts, limit=2)
    assert slots == expected and failed == [0, 1, 3][:failures]  # a lasting shortage is tried ever more seldom


@pytest.mark.parametrize("on_gpu", [False, True])
def test_one_long_prompt_among_many_short_ones_takes_the_memory_of_running_them_apart(checkpoint, monkeypatch, on_gpu):
    engine, _ = prepared(checkpoint("llama"), "llama")
    generator = torch.Generator().manual_seed(0)
    long, *short = (Prompt(torch.randint(40, 250, (size,), generator=generator)) for size in [3900] + [20] * 255)
    sizes, scores = {}, []
    spy(
        monkeypatch, kv_cache, "attend", lambda query, cache, *_: scores.append(len(query) * cache.prompt_keys.shape[2])
    )
    spy(monkeypatch, RunningBatch, "step", lambda batch: sizes.update({len(batch.sequences): batch.cache.nbytes}))
    with gpu_mode(triton=False) if on_gpu else nullcontext():
        for prompts in ([long], short, [*short[:99], long, *short[99:]]):
            engine.scheduler.release()
            done = sample(engine, prompts, limit=2, ends=0)
    assert sizes[256] < 1.5 * (sizes[1] + sizes[255])
    assert on_gpu or max(scores) <= 2 * len(long)  # the short rows get no score for the long prompt's keys
    assert_sampled_from_the_policy(engine, prompts[95:105], done[95:105])


@pytest.mark.parametrize("path", ["cpu", "gpu", "fallback"])
def test_each_row_runs_to_the_end_of_the_context_or_of_its_own_budget(checkpoint, path):
    engine, _ = prepared(checkpoint("llama"), "llama")
    engine.runner.structure.text_config.max_position_embeddings = 40
    short, long = Prompt(torch.arange(50, 60)), Prompt(torch.arange(50, 87))
    options = {"other": {"typical_p": 0.99}} if path == "fallback" else {}
    with gpu_mode(triton=False) if path == "gpu" else nullcontext():
        done = sample(engine, [short, Continuation(short, max_new_tokens=5), long], limit=35, ends=0, **options)
    assert [(len(row.tokens), row.finish_reason) for row in done] == [(30, "length"), (5, "length"), (3, "length")]


def test_running_out_of_memory_with_one_slot_is_an_error_that_leaves_later_calls_their_slots(checkpoint, monkeypatch):
    def run_out(batch):
        raise torch.OutOfMemoryError

    engine, prompts = prepared(checkpoint("llama"), "llama")
    for _ in range(2):  # a second shortage would lower the slots for the call after it
        with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
            patch.setattr(RunningBatch, "step", run_out)
            sample(engine, prompts)
        assert engine.scheduler.batch is None
    sizes = []
    spy(monkeypatch, RunningBatch, "step", lambda batch: sizes.append(len(batch.sequences)))
    sample(engine, prompts, limit=2, ends=0)
    assert sizes == [len(prompts)]


def test_an_interrupted_parity_check_runs_again_in_the_next_call(checkpoint, monkeypatch):
    engine, prompts = prepared(checkpoint("llama"), "llama")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(parity_check, "require_parity", Mock(side_effect=KeyboardInterrupt))
        sample(engine, prompts, limit=2)
    sample(engine, prompts, limit=2)
    assert engine.path == "shared"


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
