"""The instructions and the loads of each decoding kernel, from its machine code for a T4, an A40 and an H100.

    python benchmarks/instructions.py

It needs no GPU. The shapes are those of Qwen3-VL-8B and Qwen3.5-9B at 2 rows, in fp16 on a T4 and otherwise in bf16.
It exits with 1 if a product takes over 12 instructions a weight, or reads its weights in loads of under 128 bits.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

os.environ.pop("TRITON_INTERPRET", None)
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import torch
import triton
from measure import table

from fastmm.kernels.decode_attention import LayerKV, Rotation, SoftmaxParams
from fastmm.kernels.delta_rule import DeltaWeights
from fastmm.kernels.examples import Arguments, Draw
from fastmm.kernels.product import LowRank
from fastmm.kernels.sampling import SamplingMetadata
from fastmm.kernels.weights import Dense, EightBit
from support.compile_kernels import compile_for

CARDS = {75: torch.float16, 86: torch.bfloat16, 90: torch.bfloat16}
BUDGET = 12  # instructions for a weight. A T4 issues 15 while it reads one of 4 bits.


def decoding_calls(draw: Draw) -> Iterator[tuple[str, Arguments]]:
    eight_bit = EightBit((8, 4096), draw.octets(8, 4096).view(torch.int8), draw(8, dtype=torch.float32))
    for weight in (draw.four_bit(8, 4096), eight_bit, Dense((8, 4096), draw(8, 4096))):
        yield "stacked_product", (draw(2, 4096), [weight], None, LowRank(draw(2, 16), draw(8, 16)))
    yield "add_rms_norm", (draw(2, 4096), draw(2, 4096), draw.norm(4096))
    yield "gate", (draw(2, 2 * 12288), "silu")
    yield "scaled_gate", (draw(2, 2 * 12288), "silu")
    cache = LayerKV(*draw(2, 2, 8, 512, 128), *draw(2, 4, 8, 512, 128))
    query, key = draw(4, 32, 128), draw(4, 8, 128)
    rotation = Rotation(draw(4, 128), draw(4, 128), draw.norm(128), draw.norm(128))
    yield "rotate_and_store", (query, key, key, rotation, cache.keys, cache.values, draw.rows())
    yield "attend", (query, cache, draw.rows(), SoftmaxParams(0.1), None)
    yield "convolution_step", (draw(2, 8192), draw(2, 8192, 4), draw(8192, 4), None)
    state, weights = draw(2, 32, 128, 128, dtype=torch.float32), DeltaWeights(draw(32), draw(32), draw.norm(128))
    yield "delta_step", (draw(2, 8192), draw(2, 32 * 130), state, weights)
    yield "sample", (draw(2, 151_936), draw(2, dtype=torch.float64), SamplingMetadata(), draw.integers([0, 0]), None)


def per_weight(built: Mapping[str, Any]) -> float:
    """A thread of the product takes 32 bytes of each of its outputs in one turn of its loop."""
    return built["loop"] / (built["constants"]["TILES"] * 256 / built["constants"]["BITS"])


def describe(built: Mapping[str, Any]) -> str:
    loads = ", ".join(f"{count} x {bits}" for bits, count in sorted(built["loads"].items(), reverse=True))
    if built["kernel"] == "product_kernel":
        return f"{per_weight(built):.1f} a weight; {loads}"
    return f"{built['loop']} in its loop; {loads}" if built["loop"] else f"{built['instructions']} in all; {loads}"


def is_within_budget(built: Mapping[str, Any]) -> bool:
    narrow_loads = sum(count for bits, count in built["loads"].items() if bits < 128)
    scale_loads = 3 * built["constants"]["TILES"] if built["constants"]["BITS"] == 4 else 0
    return per_weight(built) <= BUDGET and narrow_loads <= scale_loads and built["tensor_cores"]


def main() -> int:
    by_card = [compile_for(card, decoding_calls(Draw(torch.device("cpu"), dtype))) for card, dtype in CARDS.items()]
    lines, faults = [], []
    for builds in zip(*by_card, strict=True):
        name = builds[0]["kernel"].removesuffix("_kernel")
        if name == "product":
            name = f"{builds[0]['constants']['BITS']}-bit product"
            faults += [f"The {name} is over its budget."] * (not all(map(is_within_budget, builds)))
        lines.append((name, *map(describe, builds)))
    print(f"Triton {triton.__version__}. Each cell has a thread's instructions, and then its loads as count x bits.\n")
    print(table(("Kernel", *(f"sm_{card}" for card in CARDS)), lines), *faults, sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
