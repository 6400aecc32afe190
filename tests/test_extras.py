"""xformers, unsloth and unsloth_zoo."""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import trl

from fastmm import FastModel
from fastmm.models.loading import xformers
from fastmm.models.loading.hardware import choose_attention
from fastmm.utils import patching
from support.data import image_rows
from support.processes import python
from support.runs import nudge, one_step


def by_hand(query, key, value, attn_bias=None, p=0.0, scale=None):
    """What xformers documents, on `(rows, tokens, heads, width)`."""
    scores = torch.einsum("bqhw,bkhw->bhqk", query, key) * (scale or query.shape[-1] ** -0.5)
    if attn_bias is not None:
        scores = scores + torch.full(scores.shape[-2:], -torch.inf).triu(1)
    by_hand.calls += 1
    return torch.einsum("bhqk,bkhw->bqhw", scores.softmax(-1), value)


def without_a_kernel(*args, **kwargs):
    raise NotImplementedError("No operator found")


@pytest.mark.parametrize(
    ("attention", "reason"),
    [(by_hand, None), (without_a_kernel, "No operator found"), (lambda q, k, v, **_: q + k + v, "differs")],
)
def test_xformers_is_chosen_only_after_a_real_call(checkpoint, monkeypatch, said, attention, reason):
    ops = SimpleNamespace(memory_efficient_attention=attention, LowerTriangularMask=object)
    monkeypatch.setitem(sys.modules, "xformers", SimpleNamespace(ops=ops))
    xformers._problem.cache_clear()
    by_hand.calls = 0
    folder = checkpoint("qwen2_5_vl")
    model, processor = FastModel.from_pretrained(
        folder, load_in_4bit=False, dtype="float32", attn_implementation="xformers"
    )
    xformers._problem.cache_clear()
    model = FastModel.get_peft_model(model)
    nudge(model, 1)
    one_step(folder, *image_rows(2, 1), model=model, processor=processor).assert_exact()
    if reason is None:
        assert model.config._attn_implementation == "xformers" and by_hand.calls > 10
    else:
        assert model.config._attn_implementation == "sdpa" and reason in said[0]


def test_xformers_gives_way_to_sdpa_while_patching_is_off(monkeypatch, said):
    monkeypatch.setattr(patching, "_is_on", False)
    assert choose_attention("xformers", torch.float32) == "sdpa" and "switched off" in said[0]


@pytest.mark.slow
def test_unsloth_zoo_agrees_on_log_probs_and_is_harmless_when_installed(checkpoint, peers_python, tmp_path):
    script = f"""
import importlib.util, os, sys, torch
from fastmm.models.loading.hardware import choose_attention
from fastmm.utils import patching
from support.data import image_rows
from support.runs import one_step
from fastmm.kernels.logit_tiles import LogitTransform
from fastmm.kernels.logprobs import token_logprobs

one_step({checkpoint("qwen2_5_vl")!r}, *image_rows(2)).assert_exact()
assert importlib.util.find_spec("unsloth_zoo") and "unsloth_zoo" not in sys.modules

os.environ |= {{"UNSLOTH_IS_PRESENT": "1", "UNSLOTH_ZOO_DISABLE_GPU_INIT": "1"}}
from unsloth_zoo.rl_replacements import chunked_hidden_states_selective_log_softmax as peer
hidden, weight, targets = torch.randn(37, 24, requires_grad=True), torch.randn(301, 24), torch.randint(301, (37,))
ours = token_logprobs(hidden, weight, None, targets, LogitTransform(temperature=0.7))[0]
theirs = peer(hidden[None], weight, targets[None], temperature=0.7)[0]
torch.testing.assert_close(ours, theirs)
torch.testing.assert_close(*(torch.autograd.grad(side.sum(), hidden) for side in (ours, theirs)), atol=1e-4, rtol=1e-4)
print("agreed")
"""
    assert "agreed" in python("-c", script, executable=peers_python, cwd=tmp_path, TORCHDYNAMO_DISABLE="1")


@pytest.mark.slow
def test_trl_that_unsloth_has_patched_is_left_alone_with_a_word():
    script = """
import inspect, sys, trl.trainer.grpo_trainer as module
stock = module.GRPOTrainer
module.GRPOTrainer = type("UnslothGRPOTrainer", (stock,), {})
sys.stderr = sys.stdout
import fastmm
assert inspect.unwrap(stock._prepare_inputs).__code__.co_filename == module.__file__
assert not hasattr(module.GRPOConfig, "use_vision")
"""
    assert "unsloth has already patched TRL" in python("-c", script)


def test_unsloth_imported_afterwards_gets_a_word(tmp_path):
    (tmp_path / "unsloth.py").touch()
    script = "import sys; sys.stderr = sys.stdout; import fastmm, unsloth"
    assert "import only one of them" in python("-c", script, cwd=tmp_path)


@pytest.mark.slow
def test_a_trl_that_the_edits_do_not_fit_is_refused_by_name_and_sft_still_works(tmp_path):
    shutil.copytree(Path(trl.__file__).parent, tmp_path / "trl")
    trainer = tmp_path / "trl/trainer/grpo_trainer.py"
    trainer.write_text(trainer.read_text().replace("= split_tensor_dict(", "= cut("))
    script = """
import fastmm
from trl import SFTTrainer
assert fastmm.utils.patching.is_applied(SFTTrainer, "__init__")
try:
    import trl.trainer.grpo_trainer
except fastmm.PatchError as error:
    print(error)
"""
    message = python("-c", script, cwd=tmp_path)
    assert f"TRL {trl.__version__}" in message and "0.20 to 1.21" in message
