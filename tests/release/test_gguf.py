"""The GGUF export, through llama.cpp's own converter, llama.cpp and Ollama."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import trl
from PIL import Image
from safetensors.torch import load_file

import fastmm
from fastmm.export.modelfile import modelfile
from support import oracle
from support.data import user
from support.llama_cpp import convertible, lenient_checkout, serving
from support.runs import load, nudge


@pytest.fixture(scope="module")
def exported(checkpoint, tmp_path_factory):
    """`exported(family)` is the folder of a tiny model's GGUF export, and its processor."""
    checkout = lenient_checkout(tmp_path_factory.mktemp("checkout"))

    def export(family):
        folder = tmp_path_factory.mktemp(family)
        model, processor = load(convertible(family, folder / "source"))
        nudge(model, 0)
        model.save_pretrained_gguf(folder / "gguf", processor, "f32", llama_cpp=checkout)
        return folder / "gguf", processor

    return export


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    if not shutil.which("ollama"):
        pytest.skip("`make test-release` installs Ollama")
    with serving(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def chat(turns, system=False):
    messages = [{"role": ("user", "assistant")[number % 2], "content": f"Text {number}."} for number in range(turns)]
    return [{"role": "system", "content": "Be brief."}] * system + messages


@pytest.mark.parametrize(
    "family",
    [
        *("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen2_5_omni", "gemma3", "gemma4", "gemma4_moe"),
        *("mistral3", "smolvlm", "idefics3"),
    ],
)
def test_the_converter_takes_each_familys_merge(exported, family):
    from gguf import GGUFReader

    folder, processor = exported(family)
    text, vision = (
        {each.name: each for each in GGUFReader(folder / name).tensors}
        for name in ("model-f32.gguf", "mmproj-f16.gguf")
    )
    assert "token_embd.weight" in text and any(name.startswith("v.blk.1.") for name in vision)
    if family == "qwen3_vl_moe":  # llama.cpp lists inputs, outputs and experts
        assert text["blk.0.ffn_down_exps.weight"].shape.tolist() == [48, 64, 4]
    if family == "mistral3":
        stored = load_file(folder.with_name("source") / "model.safetensors")
        row = stored["language_model.model.embed_tokens.weight"][processor.tokenizer.encode("[IMG_BREAK]")[0]]
        assert vision["v.token_embd.img_break"].data.tolist() == row.half().tolist()


@pytest.mark.parametrize("family", ["llava", "gemma3n", "qwen3_omni_moe"])
def test_a_family_whose_encoder_the_converter_lacks_is_an_error(exported, family):
    with pytest.raises(OSError, match=r"(?s)nothing was saved.*--mmproj.*(Unsupported model type|Can not map)"):
        exported(family)


@pytest.mark.parametrize("family", ["tied", "gemma3", "qwen2_5_vl"])
def test_ollama_reads_as_many_tokens_in_a_second_turn_as_transformers(exported, ollama, family):
    folder, processor = exported(family)
    ollama.create(family, folder)
    text = processor.apply_chat_template(chat(3), tokenize=False, add_generation_prompt=True)
    expected = getattr(processor, "tokenizer", processor).encode(text, add_special_tokens=False)
    assert ollama.chat(family, chat(3))["prompt_eval_count"] == len(expected)


def test_ollama_renders_published_chat_templates_as_transformers_does(exported, ollama):
    folder, tokenizer = exported("llama")
    published = Path(trl.__file__).with_name("chat_templates")
    names = ("qwen2_5", "qwen2_5_vl", "qwen3", "qwen3_vl", "qwen3_5_think", "gemma3", "llama3_2", "mistral", "phi4")
    awkward = """{% for m in messages %}{{ '{{""\"{' }}{{ m.content }}"{% endfor %}{{ '{' }}"""
    for template in (awkward, *((published / f"{name}.jinja").read_text() for name in names)):
        tokenizer.chat_template = template
        (folder / "Modelfile").write_text(modelfile(["model-f32.gguf"], tokenizer, [], "mark"))
        ollama.create("chat", folder)
        for messages in (chat(turns, system) for turns in (1, 3, 7) for system in (False, True)):
            expected = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            assert ollama.prompt("chat", messages) == expected


@pytest.mark.skipif(not shutil.which("llama-mtmd-cli"), reason="`make test-release` installs llama.cpp")
def test_real_smolvlm_answers_in_llama_cpp_as_the_merged_model_does(tmp_path, said):
    from sklearn.datasets import load_sample_images  # which the other stacks lack

    name, question = "HuggingFaceTB/SmolVLM-256M-Instruct", "What is this? Answer with one word."
    model, processor = fastmm.FastModel.from_pretrained(
        name, dtype=torch.float32, load_in_4bit=False, max_pixels=512**2
    )
    model = fastmm.FastModel.get_peft_model(model, finetune_vision_layers=False, target_modules=["v_proj", "down_proj"])
    photos = [Image.fromarray(pixels).resize((512, 512)) for pixels in load_sample_images().images]
    prompts = [oracle.encode(processor, [user(photo, question)]) for photo in photos]

    # Words that the base model would never say, so that the answers show both the adapter and the picture.
    taught = [processor.tokenizer.encode(f" {word}<end_of_utterance>") for word in ("Quartz", "Velvet")]
    with torch.no_grad():
        prompts = [_with_features(model, inputs) for inputs in prompts]
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 2e-3)
    for _ in range(20):
        loss = -sum(oracle.row_logprobs(model, *pair).sum() for pair in zip(prompts, taught, strict=True))
        if loss < 0.2:
            break
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    model.save_pretrained_merged(tmp_path / "merged", processor)
    model.save_pretrained_gguf(tmp_path / "gguf", processor, ["q8_0", "q4_k_m"])
    sizes = {file.name: file.stat().st_size for file in (tmp_path / "gguf").iterdir()}
    assert sizes.keys() == {"model-q8_0.gguf", "model-q4_k_m.gguf", "mmproj-f16.gguf", "Modelfile"}
    assert sizes["model-q4_k_m.gguf"] < sizes["model-q8_0.gguf"]
    assert any("size images by rules" in line for line in said)

    _widen(tmp_path / "gguf/mmproj-f16.gguf", tmp_path / "mmproj.gguf")
    merged, _ = oracle.load_plain(tmp_path / "merged")
    for photo, word in zip(photos, ("Quartz", "Velvet"), strict=True):
        inputs = oracle.encode(processor, [user(photo, question)])
        tokens = merged.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        photo.save(tmp_path / "photo.png")
        command = ["llama-mtmd-cli", "-m", "gguf/model-q8_0.gguf", "--mmproj", "mmproj.gguf"]
        command += ["--image", "photo.png", "-p", question, "--temp", "0", "-n", "6"]
        command += ["--threads", "1"]  # more would spin while the other worker holds a core
        answer = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True, timeout=300).stdout
        assert answer.strip() == processor.decode(tokens, skip_special_tokens=True).strip() == word


def _with_features(model, inputs):
    """The encoder is frozen, and need not run at each step."""
    features = model.get_base_model().model(**inputs).image_hidden_states
    return {"input_ids": inputs["input_ids"], "image_hidden_states": features}


def _widen(projector, copy):
    """The same file with its weights in fp32. conda-forge's build converts fp16 in software, at minutes a picture."""
    import gguf

    reader, writer = gguf.GGUFReader(projector), gguf.GGUFWriter(copy, "clip")
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")):  # which the writer adds
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data.astype("float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
