"""Compiles each Triton kernel for one GPU architecture, without a GPU, and prints what it needs as JSON."""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

from fastmm.kernels import layer_ops_triton as layer
from fastmm.kernels import logit_tiles_triton as tiles


def needs(kernel, types, constants, warps, capability):
    kinds = [*types, *["constexpr"] * len(constants)]
    source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, kinds, strict=True)), constants)
    built = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": warps})
    ptx = built.asm["ptx"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_text(ptx)
        command = [get_ptxas(capability).path, "-v", "--gpu-name", re.search(r"\.target (\w+)", ptx)[1], "k.ptx"]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    spills = [int(size) for size in re.findall(r"(\d+) bytes spill", report)]
    return {"kernel": f"{kernel.__name__} {types[0]} {constants}", "shared": built.metadata.shared, "spills": spills}


def variants():
    for kernel, dtype, capped in itertools.product(
        (tiles.accumulate_kernel, tiles.differentiate_kernel), ("fp16", "bf16", "fp32"), (False, True)
    ):
        types = [f"*{dtype}", "*i64", "*fp32", "i32", "fp32", "fp32"]
        yield kernel, types, {"CAPPED": capped, "BLOCK": tiles.BLOCK}, tiles.WARPS
    for dtype in ("*fp16", "*bf16", "*fp32"):
        block = {"BLOCK": layer.BLOCK}
        for scales, outer in (("*fp32", 0), ("*u8", 256)):
            types = ["*u8", "*fp32", scales, "*fp32", "*fp32", "*fp32", dtype, "i64"]
            yield layer.four_bit_kernel, types, {"SIZE": 64, "OUTER_SIZE": outer, **block}, layer.WARPS
        yield layer.eight_bit_kernel, ["*i8", "*fp32", dtype, "i32"], block, layer.WARPS
        for gelu in (False, True):
            yield layer.gate_kernel, [dtype] * 2 + ["i32"], {"GELU": gelu, **block}, layer.WARPS
            yield layer.gate_backward_kernel, [dtype] * 4 + ["i32"], {"GELU": gelu, **block}, layer.WARPS
        for width in (128, 2048, 8192):
            types = [dtype] * 4 + ["i32", "fp32", "fp32"]
            yield layer.rms_norm_backward_kernel, types, {"BLOCK": width}, layer.warps_for(width)


if __name__ == "__main__":
    print(json.dumps([needs(*variant, int(sys.argv[1])) for variant in variants()]))
