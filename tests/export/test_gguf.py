import json
import shutil

import pytest
import transformers

import fastmm
from fastmm.export import gguf, llama_cpp
from fastmm.export.modelfile import modelfile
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


def test_the_modelfile_opens_a_chat_once_and_then_ranges_over_its_messages(checkpoint):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint("gemma3"))  # which adds its BOS
    tokenizer.chat_template = (
        "{{ bos_token }}{% if messages[0].role != 'system' %}[system Be kind.]{% endif %}"
        "{% for m in messages %}[{{ m.role }} {{ m.content }}]{% endfor %}[assistant>"
    )
    template = (
        "{{ if $.System }}[system {{ $.System }}][user {{ else }}[system Be kind.][user {{ end }}"
        '{{ $role := "" }}{{ range $i, $_ := .Messages }}{{ if eq .Role "assistant" }}'
        "{{ if le (len (slice $.Messages $i)) 1 }}][assistant>{{ else }}][assistant {{ end }}"
        '{{ .Content }}{{ $role = "assistant" }}{{ else if ne .Role "system" }}'
        '{{ if eq $role "assistant" }}][user {{ end }}{{ if eq $role "user" }}\n\n{{ end }}'
        '{{ .Content }}{{ $role = "user" }}{{ end }}{{ end }}{{ if ne $role "assistant" }}][assistant>{{ end }}'
    )
    assert modelfile(["a.gguf", "b.gguf"], tokenizer, [tokenizer.eos_token_id], "mark") == (
        f'# fastmm_export mark\nFROM ./a.gguf\nFROM ./b.gguf\nTEMPLATE """{template}"""\n'
        'PARAMETER stop "<|im_end|>"\nPARAMETER repeat_penalty 1\n'
    )


def test_the_converter_gets_the_tokenizer_as_it_is_published(checkpoint, checkout, tmp_path, monkeypatch):
    source = shutil.copytree(checkpoint("llama"), tmp_path / "source")
    model, tokenizer = fastmm.FastModel.from_pretrained(source, load_in_4bit=False)
    (source / "tokenizer.model").write_text("pieces")
    monkeypatch.setattr(
        llama_cpp.LlamaCpp, "convert", lambda _, merged, *__: shutil.copytree(merged, tmp_path / "seen")
    )
    model.save_pretrained_gguf(tmp_path / "out", tokenizer, llama_cpp=checkout)
    settings = json.loads((tmp_path / "seen/tokenizer_config.json").read_text())
    assert (tmp_path / "seen/tokenizer.model").read_text() == "pieces" and settings["add_bos_token"] is False
    assert settings["added_tokens_decoder"]["258"].items() >= {"content": "<|im_end|>", "special": True}.items()


def test_a_gguf_export_replaces_only_its_own_kind(checkpoint, checkout, tmp_path, monkeypatch):
    monkeypatch.setattr(llama_cpp.LlamaCpp, "require_support", lambda *_: None)
    monkeypatch.setattr(llama_cpp.LlamaCpp, "convert", lambda _, merged, file, *__: file.write_text("GGUF"))
    model, other = (
        fastmm.FastModel.from_pretrained(checkpoint(name), load_in_4bit=False)[0] for name in ("llama", "tied")
    )
    for method in ("f16", "q8_0"):
        model.save_pretrained_gguf(tmp_path / "out", quantization_method=method, llama_cpp=checkout)
    with pytest.raises(ValueError, match="holds another model"):
        other.save_pretrained_gguf(tmp_path / "out", llama_cpp=checkout)
    assert {file.name for file in (tmp_path / "out").iterdir()} == {"Modelfile", "model-q8_0.gguf"}
