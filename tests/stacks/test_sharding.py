"""Two processes under DDP, FSDP2 and DeepSpeed. "gathered" and "sharded" are FSDP2's shared path and its fallback."""

import json

import pytest
import torch
import trl
from packaging.version import Version
from safetensors.torch import load_file

from fastmm import FastModel
from fastmm.patches.trainer.recovery import output_dir
from support import oracle, sharded, stacks
from support.data import image_rows
from support.killed import Kill
from support.pairs import in_a_pair, results_of_a_pair
from support.sharded import Case

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(Version(trl.__version__) < Version("1.15"), reason="not every trainer is patched"),
]
release = pytest.mark.release

FSDP = ("gathered", "sharded")
SECOND_HAS_TEXT = (2, 1, 0, 0, 3, 1, 0, 0)  # in the methods besides GRPO
ADAM = {"optim": "adamw_torch", "adam_epsilon": 1e-2, "learning_rate": 0.01, "weight_decay": 0.1}
CLIPPED = {"max_grad_norm": 0.05, "learning_rate": 0.5}
FOUR_BITS = {"load_in_4bit": True}

MAIN = {
    "GRPO, one has only text": Case(settings={"beta": 0.1}),
    "GRPO, one has no spread": Case(flat_rows=(0, 2), settings=ADAM),
    "SFT in full, one has only text": Case("sft", SECOND_HAS_TEXT, is_full=True, settings=CLIPPED),
}
MORE = {
    "GRPO in full": Case(is_full=True, settings={"beta": 0.1, **CLIPPED}),
    "GRPO, none has spread in the second step": Case(flat_rows=(2, 3), settings=ADAM),
    "GRPO, the encoder is used in one step only": Case(pictures=(1, 0, 0, 0), is_full=True, settings=ADAM),
    "GRPO, a group is split": Case(settings={"num_generations": 8, "num_iterations": 2, "beta": 0.1}),
    "GRPO, a frozen encoder": Case(lora={"finetune_vision_layers": False}, settings={"beta": 0.1}),
    "SFT": Case("sft", SECOND_HAS_TEXT),
    "SFT on padded batches": Case(
        "sft", SECOND_HAS_TEXT, settings={"label_smoothing_factor": 0.1}, has_usual_path=False
    ),
    "DPO in full": Case("dpo", SECOND_HAS_TEXT, is_full=True),
    "KTO": Case("kto", SECOND_HAS_TEXT, settings={"loss_type": "apo_zero_unpaired"}),
    **{method: Case(method, SECOND_HAS_TEXT) for method in ("dpo", "rloo", "distill", "hint")},
}
ONLY_FSDP = {
    "4 bits": Case(loading=FOUR_BITS, settings={"beta": 0.1}),
    "4 bits in floats": Case(loading=FOUR_BITS, stores_floats=True, settings={"beta": 0.1}),
    "FSDP's checkpointing": Case(
        fsdp_config={"activation_checkpointing": True}, settings={"gradient_checkpointing": False}
    ),
    "only the first loads": Case(fsdp_config={"cpu_ram_efficient_loading": True}, settings={"beta": 0.1}),
    "one unit": Case(fsdp_config={"auto_wrap_policy": "NO_WRAP"}),
    "mllama": Case(family="mllama", is_full=True, has_usual_path=False),  # only rows with pictures run some layers
    **{family: Case(family=family, is_full=True) for family in ("gemma3", "gemma4", "qwen3_5", "qwen3_vl")},
    "experts": Case(family="qwen3_vl_moe", is_full=True, settings={"router_aux_loss_coef": 0.0}),
}


def assert_update_of_one(cases, techniques, checkpoint, limit=1e-4, **variables):
    folders = {case.family: checkpoint(case.family) for case in cases.values()}
    (first, second), printed = results_of_a_pair(sharded.updates, cases, folders, techniques, **variables)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for name, case in cases.items():
        alone = sharded.update(case, folders[case.family])
        for technique in techniques:
            assert oracle.relative_error(first[name, technique], alone) < limit, (name, technique)
    return printed


def test_the_update_is_that_of_one_process(checkpoint):
    printed = assert_update_of_one(MAIN, ("ddp", *FSDP), checkpoint)
    assert printed.count("slower transformers fallback") == len(MAIN)


@release
@pytest.mark.parametrize("name", [*MORE, *ONLY_FSDP])
def test_under_fsdp_each_case_makes_the_update_of_one_process(checkpoint, name):
    printed = assert_update_of_one({name: (MORE | ONLY_FSDP)[name]}, FSDP, checkpoint)
    assert printed.count("keeps its layers sharded") == 1


@release
def test_under_fsdp_each_process_reads_what_it_does_under_ddp(checkpoint):
    folder = checkpoint("qwen2_5_vl")
    fsdp, ddp = (results_of_a_pair(sharded.tokens_read, folder, technique)[0] for technique in ("gathered", "ddp"))
    assert fsdp == ddp and all(ddp)


@release
@pytest.mark.parametrize("method", ["grpo", "sft"])
def test_under_fsdp_mixed_precision_only_rounds_the_update(checkpoint, method):
    case = Case(method, SECOND_HAS_TEXT, loading={"dtype": torch.bfloat16}, settings={"bf16": True, "max_steps": 1})
    assert_update_of_one({method: case}, FSDP, checkpoint, limit=0.05)


@release
def test_weights_are_gathered_if_every_gpu_has_room_and_then_graphs_outlive_a_step(checkpoint):
    folder = checkpoint("qwen2_5_vl")
    results, printed = results_of_a_pair(sharded.on_stand_in_gpus, folder)
    for roomy, tight in results:
        assert roomy["path"] == "shared" and roomy["captures"][0] == roomy["captures"][-1] > 0
        assert tight["path"] == "fallback"
    assert printed.count("GiB can be spared") == 1
    assert "disagree" not in printed  # as they would if a graph read stale weights


@release
@pytest.mark.parametrize("technique", FSDP)
def test_under_fsdp_evaluation_and_a_second_run_work(checkpoint, tmp_path, technique):
    (first, second), _ = results_of_a_pair(
        sharded.evaluate_and_train_twice, checkpoint("qwen2_5_vl"), tmp_path, technique
    )
    assert first == second and first["best"].endswith(("-1", "-2"))


@release
@pytest.mark.parametrize("technique", FSDP)
def test_under_fsdp_one_process_may_sample_more_turns(checkpoint, technique):
    (first, second), _ = results_of_a_pair(sharded.call_tools_in_one_process, checkpoint("qwen3_vl"), technique)
    assert first > 0 == second


@release
def test_under_fsdp_trls_own_sft_on_text_makes_the_update_of_one_process(checkpoint):
    assert_update_of_one(
        {"text": Case("sft", (0,) * 8, family="llama", has_usual_path=False)}, ["gathered"], checkpoint
    )


@pytest.mark.parametrize(
    "case, technique",
    [
        (Case(settings={"beta": 0.1, "max_completion_length": 2}), "gathered"),
        pytest.param(Case(is_full=True, settings={"beta": 0.1, "num_iterations": 2}), "sharded", marks=release),
        pytest.param(Case("sft", SECOND_HAS_TEXT, is_full=True, settings={"optim": "sgd"}), "gathered", marks=release),
        pytest.param(Case("sft", (0, 0, 0, 0) * 3 + (1, 1, 0, 0)), "gathered", marks=release),  # no moments to store
        pytest.param(Case("sft", SECOND_HAS_TEXT, keeps_trainer=True), "gathered", marks=release),
        pytest.param(Case("dpo", fsdp_config={"state_dict_type": "SHARDED_STATE_DICT"}), "sharded", marks=release),
    ],
)
def test_a_stopped_run_resumes_exactly_and_its_exports_are_plain(checkpoint, tmp_path, case, technique):
    assert_stops_resumes_and_exports(case, technique, checkpoint(case.family), tmp_path)


@release
@pytest.mark.parametrize("stores_floats", [False, True])
def test_a_4_bit_run_resumes_exactly_and_merges_as_in_one_process(checkpoint, tmp_path, stores_floats):
    case, folder = Case(loading=FOUR_BITS, stores_floats=stores_floats), checkpoint("qwen2_5_vl")
    results_of_a_pair(sharded.stop_resume_and_export, case, folder, tmp_path, "gathered")
    model, _ = FastModel.from_pretrained(str(tmp_path / "adapter"), dtype=torch.float32)
    model.save_pretrained_merged(tmp_path / "alone")
    merged, alone = (load_file(tmp_path / name / "model.safetensors") for name in ("merged", "alone"))
    torch.testing.assert_close(merged, alone, rtol=0, atol=0)


@release
@pytest.mark.parametrize("other", ["is busy", "saves"])
def test_under_fsdp_a_killed_process_ends_the_other_and_leaves_only_whole_checkpoints(checkpoint, tmp_path, other):
    folder = checkpoint("qwen2_5_vl")
    survivor, _ = in_a_pair(sharded.train_to_be_killed, folder, tmp_path / "run", Kill(1, other), timeout=60)
    assert survivor.code == 1 and "Process 1 (pid" in survivor.printed, survivor.printed
    assert [found.name for found in output_dir.checkpoints(tmp_path / "run")] == ["checkpoint-1", "checkpoint-2"]
    resumed, _ = results_of_a_pair(sharded.train_to_be_killed, folder, tmp_path / "run", None, True)
    unbroken, _ = results_of_a_pair(sharded.train_to_be_killed, folder, tmp_path / "unbroken")
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def assert_stops_resumes_and_exports(case, technique, folder, output, **variables):
    results, printed = results_of_a_pair(sharded.stop_resume_and_export, case, folder, output, technique, **variables)
    (weights, reply), (_, second_reply) = results
    (stop,) = output_dir.checkpoints(output / "stopped")
    assert stop.name == "checkpoint-2" and printed.count(f"{stop} before stopping") == 1
    assert output_dir.fault_of(stop) is None and reply == second_reply

    def plain(name):
        return oracle.load_plain(output / name) if case.is_full else oracle.load_plain(folder, output / name)

    plain(f"stopped/{stop.name}")
    for name in ("saved", *([] if case.is_full else ["adapter"])):
        model, processor = plain(name)
        torch.testing.assert_close(
            {name: model.get_parameter(name).detach() for name in weights}, weights, rtol=0, atol=0
        )
    inputs = oracle.encode(processor, image_rows(*case.pictures)[1][0])
    assert model.generate(**inputs, max_new_tokens=3, do_sample=False)[0, -3:].tolist() == reply

    merged = oracle.load_plain(output / "merged")[0]
    assert json.loads((output / "merged/config.json").read_text())["architectures"] == [type(merged).__name__]
    expected = (model if case.is_full else model.merge_and_unload()).state_dict()
    torch.testing.assert_close(merged.state_dict(), expected, rtol=1e-3, atol=1e-6)  # it is stored in fp16


@pytest.fixture(scope="module")
def deepspeed():
    """The options under which a pair has DeepSpeed, on its CPU accelerator."""
    folders = [stacks.package_folder(*package) for package in sharded.DEEPSPEED]
    return {"DS_ACCELERATOR": "cpu", "packages": folders}


@release
def test_under_zero_1_and_2_the_update_is_that_of_one_process(checkpoint, deepspeed):
    cases = MAIN | {name: MORE[name] for name in ("GRPO in full", "DPO in full", "hint")}
    assert_update_of_one(cases, ("zero1", "zero2"), checkpoint, **deepspeed)


@release
def test_under_zero_2_a_stopped_run_resumes_exactly(checkpoint, tmp_path, deepspeed):
    assert_stops_resumes_and_exports(
        Case(settings={"beta": 0.1}), "zero2", checkpoint("qwen2_5_vl"), tmp_path, **deepspeed
    )


@release
def test_under_zero_3_text_runs_as_stock_and_media_are_refused(checkpoint, tmp_path, deepspeed):
    folders = checkpoint("llama"), checkpoint("qwen2_5_vl")
    _, printed = results_of_a_pair(sharded.under_zero_3, *folders, tmp_path, **deepspeed)
    assert printed.count("cannot run under DeepSpeed's ZeRO-3. It runs as stock TRL") == 2
