import errno
import os
import re
import shutil
import signal
import subprocess
import sys
import weakref
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from fastmm import FastLanguageModel, FastModel
from fastmm.cli import export
from fastmm.export import layout, merged_checkpoint
from support import more_models, oracle, tiny_models
from support.data import image_rows, text_rows
from support.processes import python
from support.runs import make_trainer, nudge, trainable

BITS = {4: {}, 8: {"load_in_8bit": True}, 32: {"load_in_4bit": False}}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def trained(folder, bits=4, **settings):
    model, processor = FastModel.from_pretrained(folder, dtype=torch.float32, **BITS[bits])
    model = FastModel.get_peft_model(model, r=4, lora_alpha=6, **settings)
    nudge(model, 0, size=0.03)
    return model.eval(), processor


@torch.no_grad()
def assert_merged(model, processor, folder):
    merged, own_processor = oracle.load_plain(folder)
    prompt = (image_rows(2) if hasattr(own_processor, "tokenizer") else text_rows(9))[1][-1]
    inputs = oracle.encode(own_processor, prompt)
    torch.testing.assert_close(inputs, oracle.encode(processor, prompt))
    with model.disable_adapter():
        untrained = model(**inputs).logits
    logits = model(**inputs).logits
    assert (merged(**inputs).logits - logits).norm() < 0.05 * (logits - untrained).norm()


@pytest.mark.every_family
@pytest.mark.parametrize(
    ("family", "bits", "settings"),
    [
        *((family, 4, {}) for family in ("qwen2_5_vl", "qwen3_5", "llava", "gemma3", "smolvlm", "experts")),
        ("qwen3_vl_moe", 4, {}),
        ("qwen3_vl", 8, {}),
        ("llava", 32, {}),
        ("llava", 4, {"target_modules": ["q_proj"]}),
        ("llama", 4, {"use_dora": True}),
        ("llama", 4, {"use_rslora": True}),
        ("tied", 4, {"modules_to_save": ["lm_head"]}),
        ("biased", 32, {"bias": "all"}),
    ],
)
def test_the_merged_folder_loads_plainly_with_the_trained_logits(checkpoint, tmp_path, family, bits, settings):
    model, processor = trained(checkpoint(family), bits, **settings)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    model.save_pretrained_merged(tmp_path / "merged", processor, save_method="merged_16bit", max_shard_size="60KB")
    assert len(list((tmp_path / "merged").glob("model-*.safetensors"))) > 1
    assert_merged(model, processor, tmp_path / "merged")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.every_family
def test_a_checkpoint_that_was_stored_quantised_merges_too(checkpoint, tmp_path):
    for part in FastModel.from_pretrained(checkpoint("llava"), dtype=torch.float32):
        part.save_pretrained(tmp_path / "4bit")
    model, processor = trained(tmp_path / "4bit")
    model.save_pretrained_merged(tmp_path / "merged", processor)
    assert_merged(model, processor, tmp_path / "merged")
    if not shapes(checkpoint("llava")).keys() <= shapes(tmp_path / "4bit").keys():
        pytest.skip("this transformers saved the 4-bit checkpoint under other names, which a merge keeps")
    assert shapes(tmp_path / "merged") == shapes(checkpoint("llava"))


@pytest.mark.every_family
def test_given_a_tokenizer_the_folder_still_gets_the_whole_processor(checkpoint, tmp_path):
    model, processor = trained(checkpoint("gemma3"))
    _, tokenizer = FastLanguageModel.from_pretrained(checkpoint("gemma3"))
    model.save_pretrained_merged(tmp_path / "merged", tokenizer)
    assert_merged(model, processor, tmp_path / "merged")


@pytest.mark.every_family
@pytest.mark.parametrize("family", ["qwen2_5_omni", "qwen3_omni_moe"])
def test_an_omni_export_keeps_its_talker_and_its_layout(checkpoint, tmp_path, family):
    source = Path(checkpoint(family))
    model, processor = trained(source)
    model.save_pretrained_merged(tmp_path / "merged", processor)
    original, merged = (load_file(folder / "model.safetensors") for folder in (source, tmp_path / "merged"))
    assert merged.keys() == original.keys()
    assert all(torch.equal(merged[name], original[name]) for name in original if not name.startswith("thinker."))
    again, _ = FastModel.from_pretrained(tmp_path / "merged", dtype=torch.float32, load_in_4bit=False)
    assert again.fastmm_source.is_omni
    ids = torch.arange(30)[None]
    errors = (again(ids).logits - model(ids).logits).norm(dim=2) / model(ids).logits.norm(dim=2)
    assert errors.median() < 0.01  # rounding can send a token to another expert


def shapes(folder):
    return {name: value.shape for name, value in load_file(Path(folder, "model.safetensors")).items()}


def relaid(source, folder, change):
    """A copy of a checkpoint, with what `change` makes of its tensors."""
    shutil.copytree(source, folder)
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.every_family
@pytest.mark.parametrize("family", tiny_models.FAMILIES | more_models.FAMILIES)
def test_a_merge_has_the_names_and_shapes_of_its_source(checkpoint, tmp_path, family):
    model, processor = trained(checkpoint(family))
    model.save_pretrained_merged(tmp_path / "merged", processor)
    merged = shapes(tmp_path / "merged")
    assert merged == shapes(checkpoint(family))
    if family in ("gemma3", "llava", "paligemma"):  # as in the published index files
        assert "vision_tower.vision_model.post_layernorm.bias" in merged


@pytest.mark.every_family
def test_a_source_in_the_models_own_layout_keeps_that(checkpoint, tmp_path):
    for family in ("qwen2_5_vl", "experts"):
        own = oracle.load_plain(checkpoint(family))[0].state_dict()
        source = relaid(checkpoint(family), tmp_path / family, lambda _, own=own: own)
        model, processor = trained(source, 32)
        model.save_pretrained_merged(tmp_path / f"{family}-merged", processor)
        assert shapes(tmp_path / f"{family}-merged") == shapes(source)
        assert_merged(model, processor, tmp_path / f"{family}-merged")


@pytest.mark.every_family
@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_omni"])
def test_a_fully_trained_checkpoint_merges_under_its_own_names(checkpoint, tmp_path, family):
    for part in FastModel.from_pretrained(checkpoint(family), full_finetuning=True, dtype=torch.float32):
        part.save_pretrained(tmp_path / "run")
    export.run(str(tmp_path / "run"), tmp_path / "merged")
    assert shapes(tmp_path / "merged") == shapes(tmp_path / "run")


def test_a_stored_tied_head_is_the_trained_one_and_unloaded_tensors_are_copied(checkpoint, tmp_path):
    def extended(weights):
        head = weights["model.embed_tokens.weight"].clone()
        return weights | {"lm_head.weight": head, "model.layers.2.eh_proj.weight": torch.arange(4.0)}

    source = relaid(checkpoint("tied"), tmp_path / "source", extended)
    model, processor = FastModel.from_pretrained(source, full_finetuning=True, dtype=torch.float32)
    model.get_input_embeddings().weight.data.fill_(0.5)
    model.save_pretrained_merged(tmp_path / "merged", processor)
    merged = load_file(tmp_path / "merged/model.safetensors")
    assert shapes(tmp_path / "merged") == shapes(source)
    assert merged["lm_head.weight"].unique().tolist() == [0.5]
    assert merged["model.layers.2.eh_proj.weight"].tolist() == [0, 1, 2, 3]


def test_merging_holds_about_one_shard(checkpoint, tmp_path, monkeypatch):
    made, held, rounded = [], [], merged_checkpoint._Rounding.round

    def watching(self, merged):
        name, value = rounded(self, merged)
        made.append(weakref.ref(value))
        held.append(sum(tensor.nbytes for tensor in (ref() for ref in made) if tensor is not None))
        return name, value

    monkeypatch.setattr(merged_checkpoint._Rounding, "round", watching)
    model, processor = trained(checkpoint("gemma3n"))
    model.save_pretrained_merged(tmp_path / "merged", processor, max_shard_size="100KB")
    sizes = [path.stat().st_size for path in (tmp_path / "merged").glob("*.safetensors")]
    assert max(held) <= 2 * max(sizes) + 100_000 < sum(sizes)


def test_a_merge_that_would_change_nothing_is_an_error(checkpoint, tmp_path):
    model, processor = FastModel.from_pretrained(checkpoint("llava"))
    with pytest.raises(ValueError, match="would change no weight"):
        FastModel.get_peft_model(model).save_pretrained_merged(tmp_path / "merged", processor)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("bits", "warned"), [(4, False), (32, True)])
def test_a_small_update_gets_a_notice_only_if_rounding_undoes_it(checkpoint, tmp_path, said, bits, warned):
    """Dequantised weights lie between fp16's steps, and move with it on average. Others lie on them, and do not."""
    model, processor = FastModel.from_pretrained(checkpoint("llama"), dtype=torch.float32, **BITS[bits])
    if bits == 32:
        model.half().float()
    model = FastModel.get_peft_model(model)
    nudge(model, 0, size=1e-5)
    model.save_pretrained_merged(tmp_path / "merged", processor)
    assert [bool(re.search(r"keep about \d\d?% .*save_lora", line)) for line in said] == [True] * warned


def test_a_bias_that_the_model_has_no_place_for_is_not_dropped(checkpoint, tmp_path):
    model, processor = trained(checkpoint("llama"), lora_bias=True)
    with pytest.raises(ValueError, match=r"lora_bias.*save_lora"):
        model.save_pretrained_merged(tmp_path / "merged", processor)


def test_gemma_4_merges_in_bf16_with_its_infinite_bounds(checkpoint, tmp_path):
    model, processor = FastModel.from_pretrained(checkpoint("gemma4"), dtype=torch.bfloat16, load_in_4bit=False)
    nudge(FastModel.get_peft_model(model), 0)
    model.save_pretrained_merged(tmp_path / "merged", processor)
    stored = load_file(tmp_path / "merged/model.safetensors")
    assert {float(value) for name, value in stored.items() if name.endswith("input_max")} == {torch.inf}


def test_what_is_not_offered_names_the_way(checkpoint, tmp_path):
    model, processor = trained(checkpoint("llama"))
    model.save_lora(tmp_path / "adapter")
    for call, remedy in (
        (lambda: model.save_pretrained_merged(tmp_path / "a", processor, save_method="merged_4bit"), "merged_16bit"),
        (lambda: model.save_pretrained_merged(tmp_path / "adapter", processor), "another folder"),
        (lambda: model.save_pretrained_merged(checkpoint("llama"), processor), "another folder"),
        (lambda: model.save_pretrained_ggml("a", processor), "save_pretrained_gguf"),
    ):
        with pytest.raises((ValueError, NotImplementedError), match=remedy):
            call()


def test_a_full_disk_leaves_the_earlier_folder_and_success_keeps_other_files(checkpoint, tmp_path):
    model, processor = trained(checkpoint("llama"))
    folder = tmp_path / "merged"
    model.save_pretrained_merged(folder, processor, max_shard_size="60KB")
    (folder / "notes").mkdir()
    (folder / "notes/mine.txt").write_text("keep")
    earlier = contents(folder)
    nudge(model, 1)
    full = [None, OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))]
    with mock.patch.object(layout, "save_file", side_effect=full), pytest.raises(OSError, match="No space"):
        model.save_pretrained_merged(folder, processor, max_shard_size="60KB")
    assert contents(folder) == earlier and list(tmp_path.iterdir()) == [folder]

    model.save_pretrained_merged(folder, processor)
    assert [path.name for path in folder.glob("model*")] == ["model.safetensors"]
    assert (folder / "notes/mine.txt").read_text() == "keep"
    assert_merged(model, processor, folder)


def test_an_export_onto_another_model_is_refused(checkpoint, tmp_path):
    model, processor = trained(checkpoint("llama"), 32)
    trained(checkpoint("tied"), 32)[0].save_pretrained_merged(tmp_path / "other export")
    shutil.copytree(checkpoint("llama"), tmp_path / "same family")
    (tmp_path / "project").mkdir()
    (tmp_path / "project/config.json").write_text('{"mine": 1}')
    (tmp_path / "served").mkdir()
    (tmp_path / "served/Modelfile").write_text("FROM gemma3")
    before = contents(tmp_path)
    for name in ("other export", "same family", "project", "served"):
        with pytest.raises(ValueError, match=f"{name} holds another model"):
            model.save_pretrained_merged(tmp_path / name, processor)
    with pytest.raises(ValueError, match="holds a whole model"):
        model.save_lora(tmp_path / "same family")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("method", ["merged_16bit", "lora"])
def test_saving_again_drops_the_earlier_processor_and_keeps_the_readme(checkpoint, tmp_path, method):
    model, processor = trained(checkpoint("llava"), 32)
    for name in ("fresh", "again"):
        model.save_pretrained_merged(tmp_path / name, processor, method)
    (tmp_path / "again/README.md").write_text("My notes")
    (tmp_path / "again/additional_chat_templates").mkdir()
    for name in ("chat_template.json", "added_tokens.json", "additional_chat_templates/tool_use.jinja"):
        (tmp_path / "again" / name).write_text("earlier")
    model.save_pretrained_merged(tmp_path / "again", processor, method)
    assert contents(tmp_path / "again") == contents(tmp_path / "fresh") | {"README.md": b"My notes"}


def test_an_adapter_of_plain_peft_has_the_models_methods(checkpoint, tmp_path):
    base, processor = FastModel.from_pretrained(checkpoint("llama"), dtype=torch.float32, load_in_4bit=False)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["v_proj"]))
    nudge(model, 0, size=0.03)
    model.save_lora(tmp_path / "adapter")
    plain, _ = oracle.load_plain(checkpoint("llama"), tmp_path / "adapter")
    torch.testing.assert_close(trainable(plain), trainable(model), rtol=0, atol=0)
    assert not hasattr(plain, "save_lora")
    model.save_pretrained_merged(tmp_path / "merged")
    assert_merged(model, processor, tmp_path / "merged")


def test_a_kill_while_saving_leaves_the_earlier_folder(tmp_path):
    (tmp_path / "merged").mkdir()
    (tmp_path / "merged/model.safetensors").write_text("earlier")
    script = f"""
import os, pathlib
from fastmm.utils.files import replacing
with replacing(pathlib.Path({str(tmp_path / "merged")!r})) as draft:
    (draft / "model.safetensors").write_text("half")
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert contents(tmp_path / "merged") == {"model.safetensors": b"earlier"}


def test_pushing_uploads_the_merged_folder(checkpoint):
    model, processor = trained(checkpoint("llava"))
    with mock.patch("fastmm.export.hub.HfApi", autospec=True) as hub:
        hub.return_value.upload_folder.side_effect = lambda folder_path, **_: assert_merged(
            model, processor, folder_path
        )
        model.push_to_hub_merged("someone/model", processor, token="placeholder", private=True)
    hub.assert_called_once_with(token="placeholder")
    hub.return_value.create_repo.assert_called_once_with("someone/model", private=True, exist_ok=True)
    hub.return_value.upload_folder.assert_called_once()


def test_a_push_does_not_mix_an_adapter_with_a_whole_model(checkpoint):
    model, processor = trained(checkpoint("llama"), 32)
    with mock.patch("fastmm.export.hub.HfApi", autospec=True) as hub:
        api = hub.return_value
        for method, held in (("merged_16bit", "adapter_config.json"), ("lora", "model-00001-of-00002.safetensors")):
            api.list_repo_files.return_value = [held]
            with pytest.raises(ValueError, match=r"someone/model holds an? (adapter|whole model)"):
                model.push_to_hub_merged("someone/model", processor, method)
        api.upload_folder.assert_not_called()

        sent = []
        api.list_repo_files.return_value = ["adapter_config.json", "README.md", "chat_template.json"]
        api.upload_folder.side_effect = lambda folder_path, **_: sent.extend(contents(folder_path))
        model.push_to_hub_merged("someone/model", processor, "lora")
    assert "adapter_model.safetensors" in sent and "README.md" not in sent
    assert "chat_template.json" in api.upload_folder.call_args.kwargs["delete_patterns"]


def test_each_of_unsloths_saving_arguments_works_or_is_named(checkpoint, tmp_path, said):
    model, processor = trained(checkpoint("llama"), 32)
    model.save_pretrained_merged(tmp_path / "merged", processor, is_main_process=False)
    assert not list(tmp_path.iterdir())
    unused = {"safe_serialization": False, "tags": ["mine"], "temporary_location": "a", "maximum_memory_usage": 0.5}
    with mock.patch("fastmm.export.hub.HfApi", autospec=True) as hub:
        model.save_pretrained_merged("someone/model", processor, push_to_hub=True, save_function=torch.save, **unused)
        model.push_to_hub_merged("someone/model", revision="next", commit_description="Why", max_shard_size=None)
    assert sorted(line.split()[0] for line in said) == sorted(unused)
    first, second = hub.return_value.upload_folder.call_args_list
    assert (first.kwargs["revision"], second.kwargs["revision"]) == (None, "next")
    assert second.kwargs["commit_description"] == "Why" and hub.return_value.create_branch.call_count == 1
    with pytest.raises(ValueError, match="variant is not offered"):
        model.save_pretrained_merged(tmp_path / "merged", variant="fp16")
    with pytest.raises(TypeError, match="'tokeniser'"):
        model.save_pretrained_merged(tmp_path / "merged", tokeniser=processor)


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "allowed"), [(4, 0.05), pytest.param(8, 0.15, marks=pytest.mark.release)])
def test_real_smolvlm_trains_evaluates_trains_merges_and_reloads_without_fastmm(tmp_path, bits, allowed):
    model, processor = FastModel.from_pretrained(
        "HuggingFaceTB/SmolVLM-256M-Instruct", dtype=torch.float32, **BITS[bits]
    )
    processor.image_processor.do_image_splitting = False
    model = FastModel.get_peft_model(model, finetune_vision_layers=False)
    rows, meanings = image_rows(1)
    inputs = oracle.encode(processor, meanings[0])

    @torch.no_grad()
    def logits():
        return FastModel.for_inference(model)(**inputs).logits

    untrained = logits()
    settings = {
        "optim": "adamw_8bit",
        "learning_rate": 3e-4,
        "per_device_eval_batch_size": 4,
        "max_completion_length": 3,
    }
    trainer = make_trainer(model, processor, rows, extra={"eval_dataset": rows}, **settings)
    trainer.train()
    trainer.evaluate()
    halfway = trainable(model)
    trainer.train()
    assert trainer.fastmm.policy.path == "shared" and oracle.relative_error(trainable(model), halfway) > 0
    model.save_pretrained_merged(tmp_path / "merged", processor)

    script = """
import sys, torch
sys.modules["fastmm"] = None
from support import data, oracle
model, processor = oracle.load_plain("merged")
with torch.no_grad():
    torch.save(model(**oracle.encode(processor, data.image_rows(1)[1][0])).logits, "logits.pt")
"""
    python("-c", script, cwd=tmp_path)
    final = logits()
    share = (torch.load(tmp_path / "logits.pt") - final).norm() / (final - untrained).norm()
    print(f"{bits}-bit: the merged logits are off by {share:.2%} of the change")
    assert share < allowed
