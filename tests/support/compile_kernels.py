"""Compiles each Triton kernel for one GPU architecture, without a GPU, and prints what it needs as JSON.

The launches are those that the kernels' own Python makes, for the examples and for the shapes of real models.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock, patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastmm.kernels import examples
from fastmm.kernels.autotune import KERNELS, Unsupported
from fastmm.kernels.decode_attention import LayerKV, Rotation, SoftmaxParams
from fastmm.kernels.delta_rule import DeltaWeights
from fastmm.kernels.logit_tiles import LogitTransform
from fastmm.kernels.product import LowRank
from fastmm.kernels.sampling import SamplingMetadata
from fastmm.kernels.weights import Dense, EightBit
from fastmm.utils import gpu

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
LOAD_BITS = {"U8": 8, "S8": 8, "U16": 16, "S16": 16, "64": 64, "128": 128}


def real_shapes(draw):
    """As in Qwen3-VL-8B and Qwen3.5-9B. Sizes that only set the grid are small."""
    eight_bit = EightBit((8, 4096), draw.octets(8, 4096).view(torch.int8), draw(8, dtype=torch.float32))
    yield "dequantize", (draw(8, 4096), eight_bit)
    for weight in (draw.four_bit(8, 4096), eight_bit, Dense((8, 4096), draw(8, 4096))):
        yield "stacked_product", (draw(2, 4096), [weight] * 3, None, LowRank(draw(2, 48), draw(24, 16)))
    for width in (128, 8192):
        yield "add_rms_norm", (draw(1, width), draw(1, width), draw.norm(width))
        yield "rms_norm_backward", (draw(1, width), draw(1, width), draw.norm(width))
    stream = draw(1, 4096, dtype=torch.float32)
    yield "add_rms_norm", (stream, stream, replace(draw.norm(4096), dtype=torch.float16))
    yield "scaled_gate", (draw(1, 2 * 21_504), "gelu_tanh")  # Gemma 3 27B's
    yield "gate_backward", (draw(1, 8), draw(1, 4), "gelu_tanh")
    yield "differentiate", (*examples.differentiate(draw)[:3], LogitTransform(softcap=30.0))
    for width in (128, 256):
        cache = LayerKV(*draw(2, 2, 2, 512, width), *draw(2, 4, 2, 512, width))
        query, key = draw(4, 8, width), draw(4, 2, width)
        rotation = Rotation(draw(4, 64), draw(4, 64), draw.norm(width), draw.norm(width))
        yield "rotate_and_store", (query, key, key, rotation, cache.keys, cache.values, draw.rows())
        yield "attend", (query, cache, draw.rows(), SoftmaxParams(0.1), None)
    yield "rotate_and_store", (query, key, key, None, cache.keys, cache.values, draw.rows())
    weights = DeltaWeights(draw(2), draw(2), draw.norm(128))
    yield "delta_step", (draw(1, 4 * 128), draw(1, 2 * 130), draw(1, 2, 128, 128, dtype=torch.float32), weights)
    yield "sample", (draw(1, 248_320), draw(1, dtype=torch.float64), SamplingMetadata(), draw.integers([0]), None)


def every_call(draw):
    for kernel in KERNELS:
        yield kernel.reference.__name__, examples.arguments_for(kernel, draw.device, draw.dtype)
    yield from real_shapes(draw)


def compile_for(capability, calls):
    """Describe the kernels that these calls launch. Triton specialises and builds them as it would on that card."""
    driver = Mock(get_current_device=lambda: capability, get_current_target=lambda: GPUTarget("cuda", capability, 32))
    triton.runtime.driver.set_active(driver)
    kernels = {kernel.reference.__name__: kernel for kernel in KERNELS}
    with patch.object(gpu, "launch") as launch:
        for name, arguments in calls:
            with suppress(Unsupported):
                kernels[name].candidates["Triton"](*arguments)
    return [_describe(*call.args, **call.kwargs) for call in launch.call_args_list]


def _describe(kernel, grid, *arguments, **options):
    built = kernel.warmup(*arguments, grid=grid, **options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(built.asm["cubin"])
        listing = subprocess.check_output(
            [CUOBJDUMP, "-sass", "-res-usage", file.name], text=True, stderr=subprocess.PIPE
        )
    code = {int(address, 16): text for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listing)}
    loop = _longest_loop(code)
    pairs = zip(kernel.params, arguments, strict=True)
    return {
        "kernel": kernel.__name__,
        "constants": {parameter.name: value for parameter, value in pairs if parameter.is_constexpr},
        "shared": built.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", listing)[1]),
        "spills": sum(bool(re.search(r"\b(STL|LDL)\b", text)) for text in code.values()),
        "instructions": len(code),
        "loop": len(loop),
        "loads": _load_widths(loop or code.values()),
        "tensor_cores": any("MMA" in text for text in loop),
        "is_lane_by_lane": _is_lane_by_lane(built.asm["ttgir"]),
    }


def _longest_loop(code):
    """The instructions from a backward branch's target to that branch."""
    loops = [[]]
    for end, text in code.items():
        if (branch := re.search(r"BRA.* 0x([0-9a-f]+)", text)) and int(branch[1], 16) < end:
            loops.append([code[address] for address in code if int(branch[1], 16) <= address <= end])
    return max(loops, key=len)


def _load_widths(instructions):
    """The number of loads from global memory of each width, in bits."""
    loads = [match[1].split(".") for text in instructions if (match := re.search(r"\bLDG(?:STS)?\.(\S+)", text))]
    return Counter(next((LOAD_BITS[part] for part in parts if part in LOAD_BITS), 32) for parts in loads)


def _is_lane_by_lane(ttgir):
    """Whether the last axis of each `mma`'s tensors is the threads, as `kernels/ptx.py` needs."""
    names = set(re.findall(r"mma\.sync.*-> tensor<\w+, (#\w+)>", ttgir))
    layouts = [re.search(rf"^{name} = (.*)", ttgir, re.MULTILINE)[1] for name in names]
    return all(
        re.search(r"Thread = \[\d+, 1\], threadsPerWarp = \[1, 32\], warpsPerCTA = \[1,", one) for one in layouts
    )


if __name__ == "__main__":
    capability, dtype = sys.argv[1:]
    draw = examples.Draw(torch.device("cpu"), getattr(torch, dtype))
    print(json.dumps(compile_for(int(capability), every_call(draw))))
