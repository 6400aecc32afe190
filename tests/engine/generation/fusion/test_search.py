"""Fused modules replace those that do the same, and for no others."""

from collections import Counter

import pytest
import torch

from fastmm.engine.generation.fusion import modules
from support.rollouts import assert_sampled_from_the_policy, prepared, sample
from support.runs import spy


def fused_in_a_step(engine, prompts, monkeypatch):
    """Sample, and count the fused modules that the model calls for each token."""
    sample(engine, prompts, limit=16, ends=0)
    calls = Counter()
    for kind in ("Layer", "Attention", "DeltaNet", "MLP", "Norm"):
        owner = getattr(modules, f"Fused{kind}")

        def counted(*args, kind=kind, call=owner.__call__, **kwargs):
            calls[kind] += 1
            return call(*args, **kwargs)

        monkeypatch.setattr(owner, "__call__", counted)
    done = sample(engine, prompts, limit=16, ends=0)
    assert_sampled_from_the_policy(engine, prompts, done)
    return {kind: count / 15 for kind, count in calls.items()}


@pytest.mark.every_family
@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", {"Layer": 2, "Norm": 1}),
        ("qwen2_5_vl", {"Layer": 2, "Norm": 1}),
        ("qwen3_vl", {"Layer": 3, "Norm": 1}),
        ("qwen3_5", {"Layer": 3, "Norm": 1}),
        ("gemma3", {"Attention": 2, "MLP": 2, "Norm": 9}),
        ("sinks", {"Norm": 5}),
    ],
)
def test_each_family_decodes_with_the_largest_modules_that_match(checkpoint, monkeypatch, said, family, expected):
    assert fused_in_a_step(*prepared(checkpoint(family), family), monkeypatch) == expected
    assert not any("slower" in line for line in said)


def clamps(layer):
    layer.mlp.act_fn.forward = lambda x: torch.nn.functional.silu(x.clamp(max=20))


def scales_far_positions(layer):
    own = layer.self_attn.forward

    def forward(hidden_states, position_ids, **options):
        return own(hidden_states * (1 + position_ids // 50_000)[:, :, None], **options)

    layer.self_attn.forward = forward


def has_a_gain_that_is_still_one(layer):
    own, layer.gain = layer.forward, torch.nn.Parameter(torch.ones(1))
    layer.forward = lambda *args, **options: own(*args, **options) * layer.gain


def is_watched(layer):
    layer.self_attn.v_proj.register_forward_hook(lambda module, args, output: 2 * output)


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        (clamps, {"Attention": 1}),
        (scales_far_positions, {"MLP": 1}),
        (has_a_gain_that_is_still_one, {"Attention": 1, "MLP": 1}),
        (is_watched, {"MLP": 1}),
    ],
)
def test_a_module_that_does_more_keeps_its_own_code(checkpoint, monkeypatch, change, kept):
    engine, prompts = prepared(checkpoint("llama"), "llama")
    sample(engine, prompts, limit=16, ends=0)  # the change comes after a first search
    change(engine.runner.structure.decoder.layers[0])
    assert fused_in_a_step(engine, prompts, monkeypatch) == {"Layer": 1, "Norm": 3, **kept}


def test_a_fused_step_that_differs_as_a_whole_is_dropped_with_one_notice(checkpoint, monkeypatch, said):
    engine, prompts = prepared(checkpoint("llama"), "llama")
    spy(monkeypatch, modules, "rms_norm", lambda rows, norm: rows.add_(len(rows) == len(prompts)))
    assert fused_in_a_step(engine, prompts, monkeypatch) == {}
    assert sum("without fused modules" in line for line in said) == 1


def test_a_search_that_met_nan_is_repeated_once_the_weights_are_mended(checkpoint, monkeypatch):
    engine, prompts = prepared(checkpoint("llama"), "llama")
    embeddings = engine.runner.structure.embedding_weight.data
    saved = embeddings.clone()
    sample(engine, prompts, limit=1)  # the parity check, which fuses nothing
    unused = ~torch.isin(torch.arange(len(embeddings)), torch.cat([prompt.ids for prompt in prompts]))
    embeddings[unused] = torch.nan
    with pytest.raises(FloatingPointError):
        sample(engine, prompts, limit=16, ends=0)
    embeddings.copy_(saved)
    assert fused_in_a_step(engine, prompts, monkeypatch) == {"Layer": 2, "Norm": 1}
