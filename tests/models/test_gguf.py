import shutil
import subprocess

import pytest
import torch
from PIL import Image

import fastmm
from fastmm.models.export import gguf, llama_cpp
from fastmm.models.export.modelfile import modelfile
from support import oracle
from support.data import user
from support.runs import load


@pytest.fixture
def checkout(tmp_path):
    """A stand-in for llama.cpp, which knows one family and fails at any conversion."""
    (tmp_path / "llama").mkdir()
    listing = "print('TEXT models:\\n  - LlamaForCausalLM\\nMMPROJ models:')"
    script = f"import sys\n{listing}\nsys.exit('--outfile' in sys.argv and 'no such tensor')"
    (tmp_path / "llama" / llama_cpp.CONVERTER).write_text(script)
    return tmp_path / "llama"


def test_what_is_missing_is_named_before_any_work(checkpoint, checkout, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf, "write_merged", None)
    monkeypatch.setenv("PATH", "")
    model, processor = load(checkpoint("llava"))
    for options, message in (
        ({"llama_cpp": tmp_path}, "has no convert_hf_to_gguf.py"),
        ({"llama_cpp": checkout, "quantization_method": "q4_k_m"}, "conda install -c conda-forge llama.cpp"),
        ({"llama_cpp": checkout}, "does not know LlavaForConditionalGeneration"),
    ):
        with pytest.raises((OSError, ValueError), match=message):
            model.save_pretrained_gguf(tmp_path / "out", processor, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("name", "message"), [("gone", "cannot be downloaded"), ("other", "damaged")])
def test_a_failed_download_says_how_else_to_get_the_converter(tmp_path, monkeypatch, name, message):
    (tmp_path / "other").write_bytes(b"something else")
    monkeypatch.setenv("FASTMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(llama_cpp, "_ARCHIVE_URL", (tmp_path / name).as_uri())
    with pytest.raises(OSError, match=f"{message}.*git clone"):
        llama_cpp.LlamaCpp.find(["q8_0"])


def test_a_failed_conversion_shows_why_and_leaves_the_earlier_export(checkpoint, checkout, tmp_path):
    model, tokenizer = fastmm.FastModel.from_pretrained(checkpoint("llama"), load_in_4bit=False)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/model-q8_0.gguf").write_text("earlier")
    with pytest.raises(OSError, match="no such tensor"):
        model.save_pretrained_gguf(tmp_path / "out", tokenizer, llama_cpp=checkout)
    assert [file.read_text() for file in (tmp_path / "out").iterdir()] == ["earlier"]


def test_the_modelfile_has_the_chat_template_in_gos_syntax(checkpoint):
    _, processor = load(checkpoint("llava"))
    turn = "<|im_start|>user: {{ .Prompt }}<|im_end|><|im_start|>assistant: "
    assert modelfile(["a.gguf", "b.gguf"], processor, [processor.tokenizer.eos_token_id]).splitlines() == [
        "FROM ./a.gguf",
        "FROM ./b.gguf",
        'TEMPLATE """{{ if .System }}<|im_start|>system: {{ .System }}<|im_end|>'
        + f'{turn}{{{{ else }}}}{turn}{{{{ end }}}}{{{{ .Response }}}}<|im_end|>"""',
        'PARAMETER stop "<|im_end|>"',
    ]


@pytest.mark.release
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
