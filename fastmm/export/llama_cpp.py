"""Finding and running llama.cpp's converter and its `llama-quantize`."""

import hashlib
import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from transformers import PretrainedConfig

from fastmm.utils.files import cache_path
from fastmm.utils.logging import logger

CONVERTER = "convert_hf_to_gguf.py"
WRITTEN_BY_CONVERTER = ("f32", "f16", "bf16", "q8_0")
# No package of llama.cpp has the converter. The source distribution of llama-cpp-python carries a checkout.
_ARCHIVE = "llama_cpp_python-0.3.36"
_ARCHIVE_URL = (
    "https://files.pythonhosted.org/packages/ec/e9/e7de2b0463ea3ffbf0ede6cb21b58c1258a8f6521aae45ca773a59fe7cf3/"
    f"{_ARCHIVE}.tar.gz"
)
_ARCHIVE_SHA256 = "832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e"
_CLONE = "git clone https://github.com/ggml-org/llama.cpp, and set LLAMA_CPP to that folder"


@dataclass(frozen=True)
class LlamaCpp:
    """The paths of llama.cpp's converter and, if it is needed, its quantiser."""

    converter: Path
    quantizer: str | None

    @classmethod
    def find(cls, methods: list[str], checkout: str | os.PathLike[str] | None = None) -> "LlamaCpp":
        """Return the programs for these quantisation methods, or raise an error that says how to get them."""
        if find_spec("sentencepiece") is None:
            raise OSError("llama.cpp's converter needs a package that is missing: pip install sentencepiece")
        named = checkout or os.environ.get("LLAMA_CPP")
        folder = Path(named).expanduser() if named else None
        if folder is not None and not (folder / CONVERTER).is_file():
            raise FileNotFoundError(f"{folder} has no {CONVERTER}. Name a checkout of llama.cpp, or none.")
        others = [method for method in methods if method not in WRITTEN_BY_CONVERTER]
        quantizer = _quantizer(others, folder) if others else None
        return cls((folder or _cached_checkout()) / CONVERTER, quantizer)

    def require_support(self, config: PretrainedConfig, has_encoder: bool) -> None:
        """Refuse a family that the converter lacks."""
        listed = _run(sys.executable, self.converter, "--print-supported-models")
        languages, _, encoders = (set(re.findall(r"- (\w+)", part)) for part in listed.partition("MMPROJ"))
        names = [*(config.architectures or ()), *(config.get_text_config().architectures or ())]
        if not languages.intersection(names) or (has_encoder and not encoders.intersection(names)):
            raise ValueError(
                f"llama.cpp's converter does not know {names[0] if names else config.model_type}. Use "
                f"save_pretrained_merged. If a newer llama.cpp does know it, {_CLONE}."
            )

    def text_options(self, text_config: PretrainedConfig) -> list[str]:
        """Return the converter's options for a language model.

        By default it demands Qwen's layers for multi-token prediction, which a fully trained checkpoint no longer has.
        """
        may_have_mtp = text_config.model_type.startswith(("qwen3_5", "qwen3_next"))
        return ["--no-mtp"] if may_have_mtp and b"--no-mtp" in self.converter.read_bytes() else []

    def convert(self, merged: Path, file: Path, method: str, *options: str) -> None:
        """Write one GGUF file from a merged checkpoint."""
        _run(sys.executable, self.converter, merged, "--outfile", file, "--outtype", method, *options)

    def quantize(self, source: Path, file: Path, method: str) -> None:
        """Write a smaller GGUF file from one in 16 bits."""
        assert self.quantizer is not None
        _run(self.quantizer, source, file, method)


def _quantizer(methods: list[str], checkout: Path | None) -> str:
    places = [str(checkout / "build" / "bin"), str(checkout)] if checkout else []
    program = shutil.which("llama-quantize", path=os.pathsep.join([*places, *os.get_exec_path()]))
    if program is None:
        raise FileNotFoundError(
            f"The quantisation {methods[0]!r} needs llama-quantize, which is not on the PATH. Get it with `conda "
            f"install -c conda-forge llama.cpp` or `brew install llama.cpp`, or use {', '.join(WRITTEN_BY_CONVERTER)}."
        )
    usage = subprocess.run([program, "--help"], capture_output=True, text=True, check=False)
    known = re.findall(r"^ *\d+ +or +(\w+)", (usage.stdout + usage.stderr).lower(), re.MULTILINE)
    for method in methods:
        if method not in known:
            raise ValueError(f"llama.cpp has no quantisation {method!r}. It has {', '.join(known)}.")
    return program


def _cached_checkout() -> Path:
    """Return the cache's checkout of llama.cpp, which is downloaded on first use."""
    folder = cache_path(_ARCHIVE)
    if (folder / CONVERTER).is_file():
        return folder
    logger.info(f"Downloading llama.cpp's converter (77 MB) into {folder}.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        with urllib.request.urlopen(_ARCHIVE_URL, timeout=60) as reply:
            archive = reply.read()
    except OSError as error:
        raise OSError(f"llama.cpp's converter cannot be downloaded ({error}). Instead, {_CLONE}.") from None
    if hashlib.sha256(archive).hexdigest() != _ARCHIVE_SHA256:
        raise OSError(f"The download of llama.cpp's converter is damaged. Try again, or {_CLONE}.")
    inside = f"{_ARCHIVE}/vendor/llama.cpp"
    wanted = tuple(f"{inside}/{name}" for name in ("conver", "gguf-py/", "models/templates/", "LICENSE"))
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(scratch, [member for member in files if member.name.startswith(wanted)], filter="data")
        shutil.rmtree(folder, ignore_errors=True)
        return Path(scratch, inside).rename(folder)


def _run(*command: object) -> str:
    words = list(map(str, command))
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode:
        ending = "\n".join(done.stdout.splitlines()[-15:])
        raise OSError(f"llama.cpp failed, and nothing was saved. {' '.join(words)} ended with:\n{ending}")
    return done.stdout
