"""Gemma 3n's last layers reuse the keys and values of earlier ones, in training as in generation."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fastmm.engine.engine import Engine, ScoringBatch
from fastmm.prompts.prompt import Prompt
from support import oracle
from support.runs import load


@pytest.mark.every_family
def test_scoring_under_checkpointing_shares_keys_and_frees_them_with_no_backward(checkpoint):
    model, _ = load(checkpoint("gemma3n"))
    plain, _ = oracle.load_plain(checkpoint("gemma3n"))
    ids = torch.arange(40, 52)
    expected = plain(ids[None], use_cache=True).logits[0, 7:-1].log_softmax(1)[range(4), ids[8:]]

    engine, values = Engine(model.train()), []
    producer = engine.runner.structure.decoder.layers[1].self_attn.v_norm
    producer.register_forward_hook(lambda _, __, output: values.append(StorageWeakRef(output.untyped_storage())))
    scores = engine.score(ScoringBatch([Prompt(ids[:8])], ids[None, 8:], [4]))
    assert engine.path == "shared" and scores.logprobs.requires_grad
    torch.testing.assert_close(scores.logprobs[0], expected, atol=1e-4, rtol=0)

    del scores
    gc.collect()
    assert values and all(value.expired() for value in values)
