"""An adapter that is loaded without arguments gives the logits of the model that saved it."""

import json
import shutil
from pathlib import Path
from unittest import mock

import huggingface_hub.utils
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from trl import SFTConfig, SFTTrainer

from fastmm import FastLanguageModel, FastModel, add_new_tokens
from fastmm.models.loading.quantization import describe_precision
from support import oracle
from support.data import image_rows, picture, user
from support.runs import make_trainer, nudge

RECORD = "fastmm_adapter.json"
FP4 = transformers.BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=["down_proj"])


@pytest.fixture(autouse=True)
def offline_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    forget_sessions = getattr(
        huggingface_hub.utils, "reset_sessions", list
    )  # an older hub reads the flag once for each
    forget_sessions()
    yield
    forget_sessions()


def whole(folder, loader=FastModel, **options):
    return loader.from_pretrained(folder, **{"dtype": "float32", "load_in_4bit": False, **options})


def trained(model, seed=0, **lora):
    model = FastModel.get_peft_model(model, r=4, **lora)
    nudge(model, seed)
    return model


@torch.no_grad()
def logits(model, *ids):
    return model.eval()(input_ids=torch.tensor([[*range(70, 80), *ids]])).logits


def assert_comes_back(model, folder="adapter", *ids, **options):
    again, processor = FastModel.from_pretrained(folder, **options)
    torch.testing.assert_close(logits(again, *ids), logits(model, *ids), rtol=0, atol=1e-5)
    return again, processor


def edit(path, **changes):
    Path(path).write_text(json.dumps({**json.loads(Path(path).read_text()), **changes}))


def image_tokens(processor):
    ids = oracle.encode(processor, [user(picture(0, (112, 112)), "?")])["input_ids"]
    return int((ids == processor.image_token_id).sum())


@pytest.mark.every_family
@pytest.mark.parametrize("options", [{"load_in_16bit": True}, {"load_in_8bit": True}, {"quantization_config": FP4}])
def test_on_the_same_quantisation_unless_the_user_asks_for_another(checkpoint, said, options):
    model = trained(FastModel.from_pretrained(checkpoint("llama"), dtype="float32", **options)[0])
    model.save_pretrained("adapter")
    assert_comes_back(model)
    assert_comes_back(model, dtype=torch.float32, **options)
    assert said == []

    other, _ = FastModel.from_pretrained(
        "adapter", dtype="bfloat16", load_in_8bit="load_in_8bit" not in options, load_in_4bit=True
    )
    assert describe_precision(other).startswith("4-bit" if "load_in_8bit" in options else "8-bit")
    assert len(said) == 2 and "in float32, and is loaded in bfloat16" in said[0] and "-bit" in said[1]


def test_load_lora_names_another_quantisation(checkpoint, said):
    trained(whole(checkpoint("llama"))[0]).save_lora("adapter")
    trained(FastModel.from_pretrained(checkpoint("llama"))[0]).load_lora("adapter")
    assert "trained on unquantised weights, and this model has 4-bit NF4" in said[0]


@pytest.mark.every_family
def test_a_folder_without_a_record_loads_on_4_bits_with_the_bases_processor(checkpoint, said):
    """Plain PEFT writes the files that fastmm's first release did."""
    plain, _ = oracle.load_plain(checkpoint("llava"))
    plain = peft.get_peft_model(plain, peft.LoraConfig(target_modules=["up_proj"]))
    nudge(plain, 0)
    plain.save_pretrained("adapter")
    assert not Path("adapter", RECORD).exists()

    assert_comes_back(plain, dtype="float32", load_in_4bit=False)
    assert said == []
    model, processor = FastModel.from_pretrained("adapter")
    assert describe_precision(model).startswith("4-bit NF4") and "does not say" in said[0]
    assert isinstance(processor, transformers.LlavaProcessor)


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("llava", {}),
        ("llava", {"modules_to_save": ["lm_head"]}),
        ("biased", {}),
        ("gemma3", {"trainable_token_indices": [70]}),
    ],
    ids=["frozen", "trained head", "head with a bias", "tied"],
)
def test_with_its_added_tokens_and_again_after_a_second_save(checkpoint, family, lora):
    model, tokenizer = whole(checkpoint(family), FastLanguageModel)
    add_new_tokens(model, tokenizer, ["<box>", "</box>"], method="interpolation")
    model = trained(model, **lora)
    model.save_pretrained("adapter")
    again, _ = assert_comes_back(model, "adapter", len(tokenizer) - 1)
    again.save_lora("second")
    _, processor = assert_comes_back(model, "second", len(tokenizer) - 1)
    assert getattr(processor, "tokenizer", processor).encode("</box>")[-1] == len(tokenizer) - 1


def test_with_tokens_that_took_spare_rows(checkpoint):
    model, tokenizer = whole(checkpoint("llama"), resize_model_vocab=400)
    for part in (model, tokenizer):
        part.save_pretrained("spare")
    model, tokenizer = whole("spare")
    tokenizer.add_tokens(["<box>"])
    model.get_input_embeddings().weight.data[len(tokenizer) - 1] = 0.5
    model = trained(model)
    model.save_pretrained("adapter")
    again, _ = assert_comes_back(model, "adapter", len(tokenizer) - 1)
    assert logits(again).shape[-1] == 400


def test_without_a_record_whole_embeddings_give_the_vocabulary_its_size(checkpoint):
    plain, _ = oracle.load_plain(checkpoint("llama"))
    plain.resize_token_embeddings(400)
    plain = peft.get_peft_model(plain, peft.LoraConfig(target_modules=["up_proj"]))
    plain.save_pretrained("adapter", save_embedding_layers=True)
    assert_comes_back(plain, "adapter", 399, dtype="float32", load_in_4bit=False)


@pytest.mark.every_family
@pytest.mark.parametrize("four_bits", [False, True])
def test_over_the_adapters_that_were_merged_before_it(checkpoint, said, four_bits):
    model, tokenizer = whole(checkpoint("llama"), load_in_4bit=four_bits)
    tokenizer.add_tokens(["<box>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    first = trained(model, modules_to_save=["lm_head"])
    trained(first.merge_and_unload(), seed=1).save_pretrained("second")
    second, _ = FastModel.from_pretrained("second")
    assert any("Plain PEFT does not" in line for line in said)
    assert any("rounds much of the training away" in line for line in said) == four_bits
    torch.testing.assert_close(logits(second), logits(model), rtol=0, atol=1e-5)  # PEFT adapts a model in place

    second.merge_adapter()
    third = trained(second.unload(), seed=2)
    third.save_pretrained("adapter")
    assert_comes_back(third)
    Path("adapter/fastmm_base_change_1.safetensors").unlink()
    with pytest.raises(ValueError, match="holds the merged adapter"):
        FastModel.from_pretrained("adapter")


@pytest.mark.parametrize(("loading", "start"), [({"full_finetuning": True}, True), ({}, "pissa_niter_2")], ids=str)
def test_a_base_that_cannot_be_made_again_is_named_on_saving(checkpoint, said, loading, start):
    config = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=start)
    peft.get_peft_model(whole(checkpoint("llama"), **loading)[0], config).save_pretrained("adapter")
    assert len(said) == 1 and "save_pretrained_merged" in said[0]


@pytest.mark.every_family
def test_under_the_layer_names_of_an_earlier_transformers(checkpoint):
    plain, _ = oracle.load_plain(checkpoint("llava"))
    alphas = {"model.language_model.layers.0.mlp.up_proj": 64}
    config = peft.LoraConfig(target_modules=["up_proj"], modules_to_save=["lm_head"], alpha_pattern=alphas)
    plain = peft.get_peft_model(plain, config)
    nudge(plain, 0)
    plain.save_pretrained("adapter")

    def earlier(name):
        name = name.replace("model.language_model.", "language_model.model.")
        return name.replace("lm_head", "language_model.lm_head")

    file = "adapter/adapter_model.safetensors"
    save_file({earlier(name): weight for name, weight in load_file(file).items()}, file)
    targets = r"language_model\.model\.layers\.\d\.mlp\.up_proj"
    edit("adapter/adapter_config.json", target_modules=targets, alpha_pattern={earlier(*alphas): 64})
    assert_comes_back(plain, dtype="float32", load_in_4bit=False)


@pytest.mark.filterwarnings("ignore:Found .*adapter keys")
def test_weights_that_fit_no_layer_are_an_error(checkpoint):
    trained(whole(checkpoint("llama"))[0]).save_pretrained("adapter")
    file = "adapter/adapter_model.safetensors"
    save_file({name.replace("layers.1", "layers.7"): weight for name, weight in load_file(file).items()}, file)
    with pytest.raises(ValueError, match=r"fit no layer.*layers\.7"):
        FastModel.from_pretrained("adapter")


def test_on_the_same_folder_from_anywhere_and_says_if_that_has_changed(checkpoint, said, monkeypatch):
    shutil.copytree(checkpoint("llama"), "base")
    model = trained(whole("base")[0])
    model.save_pretrained("elsewhere/adapter")
    monkeypatch.chdir("elsewhere")
    assert_comes_back(model)

    Path("../base").rename("../moved")
    with pytest.raises(ValueError, match=r"not there\. Set base_model_name_or_path"):
        FastModel.from_pretrained("adapter")
    shutil.copytree(checkpoint("biased"), "../base")
    edit("adapter/adapter_config.json", base_model_name_or_path="../moved")
    again, _ = assert_comes_back(model)
    assert said == []

    again.save_pretrained("adapter")
    again.save_pretrained_merged("merged")
    shutil.copy("merged/model.safetensors", "../moved/next")
    Path("../moved/next").replace("../moved/model.safetensors")
    FastModel.from_pretrained("adapter")
    assert "are not those that the adapter" in said[-1]


def test_on_the_same_commit_of_a_repository(checkpoint, said):
    repository, cached = Path("cache/models--someone--base"), {"cache_dir": "cache", "local_files_only": True}

    def publish(commit, scale):
        folder = shutil.copytree(checkpoint("llama"), repository / "snapshots" / commit)
        weights = load_file(Path(checkpoint("llama"), "model.safetensors"))
        save_file(
            {name: scale * weight for name, weight in weights.items()}, folder / "model.safetensors", {"format": "pt"}
        )
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)

    publish("a" * 40, 1)
    model = trained(whole("someone/base", **cached)[0])
    model.save_pretrained("adapter", save_embedding_layers=False)
    publish("b" * 40, 2)
    assert_comes_back(model, **cached)
    assert said == []

    latest, _ = FastModel.from_pretrained("adapter", revision="main", **cached)
    assert not torch.allclose(logits(latest), logits(model), atol=0.01) and "is loaded on main" in said[0]
    shutil.rmtree(repository / "snapshots" / ("a" * 40))
    assert_comes_back(latest, **cached)
    assert "cannot be fetched" in said[1]


@pytest.mark.parametrize(("text", "message"), [('{"format": 2}', "Upgrade fastmm"), ('{"format": 1, "ba', "damaged")])
def test_a_record_that_cannot_be_read_is_named(tmp_path, text, message):
    peft.LoraConfig(base_model_name_or_path="base").save_pretrained(tmp_path)
    (tmp_path / RECORD).write_text(text)
    with pytest.raises(ValueError, match=f"{RECORD}.*{message}"):
        FastModel.from_pretrained(tmp_path)


def test_with_its_image_size_and_config_settings_and_so_does_its_merge(checkpoint, said):
    model, processor = whole(checkpoint("qwen2_5_vl"), max_pixels=56 * 56, rms_norm_eps=0.1)
    assert image_tokens(processor) == 4
    model = trained(model)
    model.save_pretrained("all/adapter")
    again, processor = assert_comes_back(model, "all", subfolder="adapter", max_pixels=56 * 56)
    assert image_tokens(processor) == 4 and said == []
    again.save_pretrained_merged("merged")
    assert image_tokens(transformers.AutoProcessor.from_pretrained("merged")) == 4

    _, processor = FastModel.from_pretrained("all/adapter", max_pixels=84 * 84)
    assert image_tokens(processor) == 9 and "trained at another image size" in said[-1]


def test_from_a_grpo_checkpoint_of_a_model_that_fastmm_did_not_load(checkpoint):
    plain, processor = oracle.load_plain(checkpoint("llava"))
    processor.tokenizer.add_tokens(["<box>"])
    plain.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
    extra = {"peft_config": peft.LoraConfig(target_modules=["up_proj"])}
    trainer = make_trainer(plain, processor, image_rows(1)[0], extra=extra, output_dir="run", save_strategy="steps")
    trainer.train()
    assert_comes_back(trainer.model, "run/checkpoint-1", len(processor.tokenizer) - 1, dtype="float32")


@pytest.mark.every_release
def test_from_trainers_that_were_given_no_processor(checkpoint):
    model, processor = whole(checkpoint("llava"))
    processor.chat_template = "Look. " + processor.chat_template
    model = trained(model)
    assert make_trainer(model, None, image_rows(1)[0]).processing_class is processor

    args = SFTConfig("run", max_steps=1, save_steps=1, bf16=False, report_to="none", dataloader_pin_memory=False)
    trainer = SFTTrainer(model=model, args=args, train_dataset=[{"text": "Count on"}])
    trainer.train()
    trainer.save_model("saved")
    for folder in ("run/checkpoint-1", "saved"):
        assert assert_comes_back(model, folder)[1].chat_template.startswith("Look. ")


def test_from_an_upload_and_under_any_name(checkpoint):
    model = peft.get_peft_model(whole(checkpoint("llama"))[0], peft.LoraConfig(target_modules=["up_proj"]), "mine")
    nudge(model, 0)

    def upload(folder, *args, **kwargs):
        assert_comes_back(model, Path(folder, "mine"))

    with (
        mock.patch("huggingface_hub.HfApi.create_repo"),
        mock.patch("transformers.utils.hub.create_repo", create=True),
        mock.patch("transformers.utils.hub.create_and_tag_model_card"),
        mock.patch.object(model, "_upload_modified_files", side_effect=upload) as uploading,
    ):
        model.push_to_hub("someone/adapter")
    uploading.assert_called_once()


def test_from_what_a_trainer_uploads_during_a_run(checkpoint):
    model, tokenizer = whole(checkpoint("llama"))
    settings = {"bf16": False, "report_to": "none"}
    args = SFTConfig("run", push_to_hub=True, hub_model_id="someone/adapter", **settings)
    with mock.patch.object(SFTTrainer, "init_hf_repo"):
        trainer = SFTTrainer(trained(model), args, train_dataset=[{"text": "Count on"}], processing_class=tokenizer)
    trainer.model.save_pretrained("run/checkpoint-1")
    for file in Path("run/checkpoint-1").glob("adapter_*"):  # as the trainer does before each upload
        shutil.copy(file, "run")
    assert_comes_back(trainer.model, "run")
