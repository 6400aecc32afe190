"""The size of a model's states, as its config predicts it."""

import pytest
import torch

from fastmm.engine.memory.state_size import StateSize
from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.prefill.prefill import prefill
from fastmm.prompts.prompt import Prompt
from support.runs import load


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "gemma4"])
def test_the_config_gives_the_size_of_a_real_prefill(checkpoint, family):
    runner = ModelRunner(load(checkpoint(family))[0].eval())
    with torch.no_grad():
        records = prefill(runner, Prompt(torch.arange(5))).layers.values()
    size = StateSize.of_config(runner.structure.text_config, torch.float32)
    assert 5 * size.per_token == sum(
        record["keys"].nbytes + record["values"].nbytes for record in records if "keys" in record
    )
    assert size.per_row == sum(record["recurrence 0"].nbytes for record in records if "keys" not in record)
