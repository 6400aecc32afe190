"""Optional packages that are installed, but too old or built for another torch. Each test has its own process."""

import pytest

from support.processes import python, start_python

pytestmark = pytest.mark.slow


def install(folder, package, version, source):
    """Install a stand-in where a process that runs in `folder` finds it before any real one."""
    (folder / package).mkdir()
    (folder / package / "__init__.py").write_text(source)
    metadata = folder / f"{package}-{version}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n")
    (metadata / "top_level.txt").write_text(package)


def run(*args, cwd):
    """The process's output and its errors, with progress bars on, as they are for a user."""
    process = start_python(*args, cwd=cwd, HF_HUB_DISABLE_PROGRESS_BARS=None)
    output, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors[-6000:]
    return output, errors


@pytest.mark.parametrize(
    ("version", "error", "imported_first"),
    [
        pytest.param("0.10.0", "ImportError", ["peft", "trl.trainer.grpo_trainer"], marks=pytest.mark.every_family),
        pytest.param("0.17.0", "OSError", [], marks=pytest.mark.every_family),
        ("0.17.0", "NameError", ["transformers"]),
    ],
)
def test_a_run_that_does_not_use_them_finishes(checkpoint, tmp_path, version, error, imported_first):
    for package, release in (("torchao", version), ("flash_attn", "2.8.3"), ("xformers", "0.0.29")):
        install(tmp_path, package, release, f"raise {error}('undefined symbol')")
    output, errors = run("-m", "support.whole_run", checkpoint("llama"), *imported_first, cwd=tmp_path)
    assert output.splitlines()[-1] == "finished"

    # transformers never imports the old one, so there is nothing to say about it.
    about_torchao = [line for line in errors.splitlines() if "torchao" in line]
    assert len(about_torchao) == (version == "0.17.0")
    assert all(f"cannot be imported ({error}: undefined symbol)" in line for line in about_torchao)
    if not imported_first:
        # Some stacks hold an old `kernels`, and transformers' request to upgrade it is one that a user can act on.
        assert all(line.startswith("fastmm: ") or "upgrade kernels" in line for line in errors.splitlines()), errors


@pytest.mark.every_family
def test_a_run_that_asks_for_them_is_told_why_not(checkpoint, tmp_path):
    install(tmp_path, "torchao", "0.10.0", "")
    install(tmp_path, "flash_attn", "2.8.3", "raise OSError('undefined symbol')")
    install(tmp_path, "xformers", "0.0.29", "raise KeyError('another torch')")
    script = f"""
import fastmm, pytest, torch
from unittest import mock
from transformers.utils import import_utils, is_flash_attn_2_available

with mock.patch.object(import_utils, "is_torch_cuda_available", return_value=True):  # or it is never looked at
    assert is_flash_attn_2_available.__wrapped__() and not is_flash_attn_2_available()
folder = {checkpoint("llama")!r}
for attention in ("flash_attention_2", "xformers"):
    model, _ = fastmm.FastModel.from_pretrained(folder, load_in_16bit=True, attn_implementation=attention)
    assert model.config._attn_implementation == "sdpa"

layer = model.model.layers[0].mlp.up_proj
tensor_class = type("AffineQuantizedTensor", (torch.Tensor,), {{"__module__": "torchao.dtypes"}})
layer._parameters["weight"] = layer.weight.detach().as_subclass(tensor_class)
with pytest.raises(ImportError, match="torchao"):
    fastmm.FastModel.get_peft_model(model)
"""
    _, errors = run("-c", script, cwd=tmp_path)
    assert "flash_attn is installed but cannot be imported (OSError: undefined symbol)" in errors
    assert "attn_implementation='flash_attention_2' is not installed or does not run" in errors
    assert "attn_implementation='xformers' does not run here (KeyError: 'another torch')" in errors


@pytest.mark.parametrize(
    ("source", "usable"),
    [(None, True), ("", True), ("import a_missing_dependency", False)],
    ids=["absent", "fine", "broken"],
)
def test_torchao_is_judged_by_the_submodules_that_transformers_imports(tmp_path, source, usable):
    install(tmp_path, "torchao", "0.17.0", "")
    (tmp_path / "torchao/quantization.py").touch()
    (tmp_path / "torchao/prototype/safetensors").mkdir(parents=True)
    if source is not None:
        (tmp_path / "torchao/prototype/safetensors/safetensors_support.py").write_text(source)
    script = "import fastmm, transformers.utils; print(transformers.utils.is_torchao_available())"
    assert python("-c", script, cwd=tmp_path).strip() == str(usable)


def test_bitsandbytes_fetches_no_kernel_and_the_kernels_package_is_itself_afterwards(tmp_path):
    install(tmp_path, "kernels", "0.13.0", "def get_kernel(*args, **kwargs): print('fetching'); raise OSError")
    script = """
import importlib, sys
if sys.argv[1:]:
    import fastmm
import bitsandbytes, kernels, torch
from unittest import mock

# The download is tried only on some CPUs, so the module runs again as if on one of them.
print("again")
bitsandbytes.functional.has_avx512bf16 = lambda: True
with mock.patch("bitsandbytes._ops.register_kernel"):
    importlib.reload(bitsandbytes.backends.cpu.ops)
assert sys.modules["kernels"] is kernels and kernels.__file__.endswith("kernels/__init__.py")
"""
    output, errors = run("-c", script, cwd=tmp_path)
    assert output.endswith("again\nfetching\n") and "Failed to load" in errors
    assert run("-c", script, "with fastmm", cwd=tmp_path) == ("again\n", "")
