"""Whether the registry is complete, judged by snapshots of the libraries that know nothing of it."""

import json

import pytest

from fastmm.__main__ import main
from fastmm.utils import patching
from support.processes import output_of, start_python


@pytest.fixture(scope="module")
def reports(checkpoint):
    """Of the same program with the patches and without. A hybrid model needs the most patches."""
    command = ("-m", "support.patched_run", checkpoint("qwen3_5"))
    processes = [start_python(*command, FASTMM_PATCH=setting) for setting in (None, "0")]
    return [json.loads(output_of(process)) for process in processes]


@pytest.mark.slow
def test_every_change_is_in_the_registry(reports):
    used = reports[0]["used"]
    assert used["unlisted"] == []
    assert {
        "trl.trainer.grpo_trainer.GRPOTrainer.__init__.__code__",
        "trl.trainer.sft_trainer.SFTTrainer.compute_loss",
        "trl.trainer.grpo_config.GRPOConfig.__dataclass_fields__",
        "peft.peft_model.PeftModel.save_pretrained",
        "transformers.utils.is_torchao_available",
    } <= set(used["changed"])


@pytest.mark.slow
def test_unpatch_leaves_no_change_even_when_another_model_is_loaded(reports):
    assert reports[0]["unpatched"]["changed"] == []
    assert reports[0]["result without patches"] == reports[0]["result"]


@pytest.mark.slow
def test_a_trainer_from_before_unpatch_refuses_to_run_until_patch(reports):
    for refusal in reports[0]["old trainer"]:
        assert refusal.startswith("PatchError") and "fastmm.patch()" in refusal
    assert reports[0]["old trainer, patched again"] is None


@pytest.mark.slow
def test_the_variable_prevents_every_change_and_a_model_gives_the_same_results(reports):
    with_patches, without = reports
    assert without["used"]["changed"] == []
    assert without["result"] == with_patches["result"]
    assert "fastmm_adapter.json" in without["adapter's files"]


@pytest.mark.slow
def test_a_trainer_that_was_made_without_the_patches_refuses_to_run_with_them(reports):
    assert "was made while fastmm's patches were off" in reports[1]["old trainer, patched again"]


@pytest.mark.slow
def test_patch_makes_the_same_changes_as_the_import(reports):
    """The program has also checked a GRPO step against the plain model by then."""
    for report in reports:
        assert report["patched again"]["unlisted"] == []
        assert report["patched again"]["reasons"] == reports[0]["used"]["reasons"]


def test_the_train_command_says_that_it_needs_the_patches(monkeypatch, capsys):
    monkeypatch.setattr(patching, "_is_on", False)
    with pytest.raises(SystemExit, match="2"):
        main(["train", "model", "rows.jsonl"])
    assert "needs fastmm's patches" in capsys.readouterr().err
