"""Everything that needs a GPU, in one table: the kernel tests, each kernel beside its peers, and whole 4-bit steps.

    python benchmarks/gpu_check.py [--small] [--output FILE]

It needs no network: the model has random weights, at the shape of Qwen3-VL-2B. `--small` shrinks everything so that
it also runs on a CPU, where its figures mean nothing.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from measure import in_own_process, machine, seconds, table
from step import Workload, compare

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Line = tuple[str, str, str, str, str]  # what, the peer, its figure, fastmm's, and the outcome


@dataclass(frozen=True)
class Size:
    text: dict[str, Any]
    layers: int
    vocabulary: int
    tower: dict[str, Any]
    tokens: int
    new_tokens: int
    repeats: int


FULL = Size(
    {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    layers=28,
    vocabulary=151_936,
    tower={
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "depth": 24,
        "num_heads": 16,
        "num_position_embeddings": 2304,
    },
    tokens=2048,
    new_tokens=32,
    repeats=5,
)
SMALL = Size(
    {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
    layers=2,
    vocabulary=512,
    tower={},
    tokens=32,
    new_tokens=3,
    repeats=1,
)


def dtypes() -> list[torch.dtype]:
    native = DEVICE == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
    return [torch.float16, torch.bfloat16] if native else [torch.float16]


def timed(what: str, peer: str, theirs: float, ours: float) -> Line:
    return what, peer, f"{1000 * theirs:.2f} ms", f"{1000 * ours:.2f} ms", f"{theirs / ours:.2f}x the speed"


def kernel_tests(size: Size) -> list[Line]:
    # Each shape in a property test is a compilation on a GPU, so those and the ahead-of-time tests are left to CI.
    chosen = "first_use" if size is SMALL else "not slow and not hypothesis"
    option = "-k" if size is SMALL else "-m"
    command = [sys.executable, "-m", "pytest", "-q", "tests/kernels", option, chosen]
    command += (
        [] if size is SMALL else ["tests/engine/test_rollout.py::test_cuda_graphs_sample_what_the_eager_loop_does"]
    )
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    print(done.stdout, done.stderr, file=sys.stderr)
    summary = (done.stdout or done.stderr).strip().splitlines()[-1]
    return [("kernel tests", "", "", summary, "passed" if done.returncode == 0 else "FAILED")]


def layer_kernels(size: Size) -> list[Line]:
    import bitsandbytes as bnb
    from layer import forward_of, layers

    from fastmm.kernels.lora import dequantized, ops_for
    from fastmm.models.quantization import quantized_weight

    lines, dtype, time = [], dtypes()[-1], partial(seconds, repeats=size.repeats)

    def there_and_back(forward: Callable[[], torch.Tensor]) -> float:
        with torch.autocast(DEVICE, dtype):
            return time(lambda: forward().sum().backward())

    for bits in (4, 8):
        models = layers(size.text, bits, dtype, torch.float32)
        x = torch.randn(1, size.tokens, size.text["hidden_size"], device=DEVICE, dtype=dtype, requires_grad=True)
        pair = [model.get_base_model().model.layers[0] for model in models.values()]
        ops = ops_for(x)
        assert DEVICE == "cpu" or ops.__name__.endswith("triton"), "the Triton kernels failed their first-use check"
        parts: dict[str, list[Any]] = {
            "decoder layer": [forward_of(model, size.tokens, dtype) for model in models.values()],
            "one projection": [partial(layer.mlp.up_proj, x) for layer in pair],
            "gated MLP": [partial(layer.mlp, x) for layer in pair],
            **({"RMS norm": [partial(layer.input_layernorm, x) for layer in pair]} if bits == 4 else {}),
        }
        for name, forwards in parts.items():
            lines.append(
                timed(f"{bits}-bit {name}, forward and backward", "bitsandbytes + PEFT", *map(there_and_back, forwards))
            )
        base = pair[1].mlp.up_proj.base_layer
        weight: Any = quantized_weight(base)
        if bits == 4:
            theirs = partial(bnb.functional.dequantize_4bit, base.weight.data, base.weight.quant_state)
        else:
            theirs = partial(bnb.functional.int8_vectorwise_dequant, weight.values, weight.scales)
        lines.append(
            timed(
                f"{bits}-bit dequantisation",
                "bitsandbytes",
                time(theirs),
                time(partial(dequantized, [weight], dtype, ops)),
            )
        )
    return lines


def logprob_seconds(size: Size, whose: str) -> float:
    """The log-probs of a frozen head, forward and backward. Each peer has a process to itself."""
    dtype, width = dtypes()[-1], size.text["hidden_size"]
    hidden = torch.randn(size.tokens, width, device=DEVICE, dtype=dtype, requires_grad=True)
    weight = torch.empty(size.vocabulary, width, device=DEVICE, dtype=dtype).normal_(std=width**-0.5)
    targets = torch.randint(size.vocabulary, (size.tokens,), device=DEVICE)
    run: Callable[[], Any]
    if whose == "fastmm":
        from fastmm.kernels.logit_tiles import LogitTransform
        from fastmm.kernels.logprobs import token_logprobs

        run = partial(token_logprobs, hidden, weight, None, targets, LogitTransform())
    elif whose == "trl":
        from trl.trainer import utils

        settings = (1.0, utils._CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, ("log_probs", "entropy"), None, None)
        run = partial(utils._ChunkedLogProbFunction.apply, hidden, weight, None, targets, *settings)
    elif whose == "liger_kernel":
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        run = partial(LigerFusedLinearCrossEntropyLoss(reduction="sum"), weight, hidden, targets)
    else:
        os.environ |= {"UNSLOTH_IS_PRESENT": "1", "UNSLOTH_ZOO_DISABLE_GPU_INIT": "1"}
        from unsloth_zoo.rl_replacements import chunked_hidden_states_selective_log_softmax as chunked

        run = partial(chunked, hidden[None], weight, targets[None])

    def there_and_back() -> None:
        output = run()
        (output[0] if isinstance(output, tuple) else output).sum().backward()

    return seconds(there_and_back, size.repeats)


def logprob_kernels(size: Size) -> Iterator[Line]:
    what, ours = (
        f"log-probs of {size.tokens} tokens, forward and backward",
        in_own_process(logprob_seconds, size, "fastmm"),
    )
    for peer in ("trl", "liger_kernel", "unsloth_zoo"):
        if importlib.util.find_spec(peer) is None:
            yield what, peer, "not installed", f"{1000 * ours:.2f} ms", ""
            continue
        try:
            yield timed(what, peer, in_own_process(logprob_seconds, size, peer), ours)
        except Exception as error:  # noqa: BLE001 - a peer's failure, of any kind, is a result
            yield what, peer, f"did not run: {error!r:.60}", f"{1000 * ours:.2f} ms", ""


def build_model(size: Size, folder: str) -> None:
    import transformers

    from support import tiny_models

    tiny, processor = tiny_models.FAMILIES["qwen3_vl"]()
    settings = tiny.to_dict()
    settings["text_config"] |= {**size.text, "num_hidden_layers": size.layers, "vocab_size": size.vocabulary}
    settings["vision_config"] |= {**size.tower, "out_hidden_size": size.text["hidden_size"]}
    if size.tower:
        settings["text_config"]["rope_parameters"]["mrope_section"] = [24, 20, 20]
        settings["vision_config"]["deepstack_visual_indexes"] = [5, 11, 17]
        processor.image_processor = transformers.Qwen2VLImageProcessor(patch_size=16)
    with torch.device(DEVICE):
        config = type(tiny)(**settings | {"tie_word_embeddings": True})
        transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float16).save_pretrained(folder)
    processor.save_pretrained(folder)


def steps(size: Size) -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as folder:
        in_own_process(build_model, size, folder)
        for dtype in dtypes():
            stock, ours = compare(
                Workload(folder, new_tokens=size.new_tokens, four_bit=True, dtype=dtype), steps=1
            ).values()
            yield timed(f"4-bit GRPO step in {dtype}", "stock TRL", stock["step"], ours["step"])
            peaks = [f"{side['peak'] / 1e9:.2f} GB" for side in (stock, ours)]
            yield (
                f"its peak memory in {dtype}",
                "stock TRL",
                peaks[0],
                peaks[1],
                f"{ours['peak'] / stock['peak']:.0%} of it",
            )
    if torch.bfloat16 not in dtypes():
        yield "4-bit GRPO step in torch.bfloat16", "", "", "", "this GPU has no bf16"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--output", type=Path, default=Path("outputs/gpu-check.md"))
    options = parser.parse_args()
    if DEVICE == "cpu" and not options.small:
        parser.error("no CUDA GPU is visible. --small (make gpu-check ARGS=--small) runs the same code on a CPU.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    size, lines = SMALL if options.small else FULL, list[Line]()
    for part in (kernel_tests, layer_kernels, logprob_kernels, steps):
        try:
            lines.extend(in_own_process(layer_kernels, size) if part is layer_kernels else part(size))
        except Exception as error:  # noqa: BLE001 - one part's failure must not cost the others' figures
            lines.append((part.__name__, "", "", repr(error)[:200], "FAILED"))
    report = f"{machine()}\n\n{table(('What', 'Peer', 'Peer took', 'fastmm took', 'fastmm has'), lines)}\n"
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(report)
    print(report)
    return int(any(line[-1] == "FAILED" for line in lines))


if __name__ == "__main__":
    sys.exit(main())
