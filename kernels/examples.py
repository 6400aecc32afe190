"""Small random arguments for each kernel, under the kernel's own name. Each takes as many branches as it can."""

from dataclasses import dataclass, field
from typing import Any

import torch
from bitsandbytes.functional import get_4bit_type
from torch import Tensor

from fastmm.kernels.autotune import Kernel
from fastmm.kernels.decode_attention import LayerKV, Rotation, SlotTable, SoftmaxParams
from fastmm.kernels.delta_rule import DeltaWeights
from fastmm.kernels.layer_ops import Norm
from fastmm.kernels.logit_tiles import LogitTransform, empty_softmax
from fastmm.kernels.product import LowRank
from fastmm.kernels.sampling import NEVER, SamplingMetadata
from fastmm.kernels.weights import FourBit, NestedScales

Arguments = tuple[Any, ...]


@dataclass(frozen=True)
class Draw:
    """Makes tensors from random numbers of its own."""

    device: torch.device
    dtype: torch.dtype
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def __call__(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, dtype or self.dtype)

    def octets(self, *shape: int) -> Tensor:
        return torch.randint(256, shape, generator=self.generator).to(self.device, torch.uint8)

    def integers(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, device=self.device)

    def norm(self, width: int) -> Norm:
        return Norm(self(width), 1.0, 1e-6)

    def four_bit(self, outputs: int, inputs: int) -> FourBit:
        blocks = outputs * inputs // 64
        scale_code, scales, offset = (self(*shape, dtype=torch.float32) for shape in ([256], [blocks // 256 + 1], []))
        nested = NestedScales(scale_code, scales, 256, offset)
        code = get_4bit_type("nf4", device=self.device)
        return FourBit((outputs, inputs), self.octets(32 * blocks), code, self.octets(blocks), 64, nested, "nf4")

    def rows(self) -> SlotTable:
        """Three rows of two prompts, and an idle one."""
        values: tuple[list[Any], ...] = ([150, 0, 9, 0], [2, 0, 1, -1], [[1, 2], [0, -1]], [140, 3])
        return SlotTable(*map(self.integers, values))


def arguments_for(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> Arguments:
    """Return the example of a kernel."""
    return globals()[kernel.reference.__name__](Draw(device, dtype))


def dequantize(draw: Draw) -> Arguments:
    return draw(5, 320), draw.four_bit(5, 320)


def stacked_product(draw: Draw) -> Arguments:
    weights = [draw.four_bit(20, 320), draw.four_bit(4, 320)]
    return draw(2, 320), weights, draw(24), LowRank(4 * draw(2, 8), draw(24, 4)), draw(24, dtype=torch.float32)


def gate(draw: Draw) -> Arguments:
    return draw(3, 640), "silu"


def gate_backward(draw: Draw) -> Arguments:
    return draw(3, 640), draw(3, 320), "silu"


def scaled_gate(draw: Draw) -> Arguments:
    return draw(3, 640) * draw.integers([[1], [8], [300]]), "silu"


def scaled_gate_backward(draw: Draw) -> Arguments:
    return draw(3, 640), draw(3, 320), 1 + draw(3, 1, dtype=torch.float32).abs(), "silu"


def rms_norm(draw: Draw) -> Arguments:
    return draw(3, 320), draw.norm(320)


def add_rms_norm(draw: Draw) -> Arguments:
    return draw(3, 320), draw(3, 320), draw.norm(320)


def rms_norm_backward(draw: Draw) -> Arguments:
    return draw(3, 320), draw(3, 320), draw.norm(320)


def accumulate(draw: Draw) -> Arguments:
    tile = draw(5, 3001)
    return tile, draw.integers([0, 7, 3000, -4, 3001]), empty_softmax(tile), LogitTransform(temperature=0.7)


def differentiate(draw: Draw) -> Arguments:
    tile, targets, _, transform = accumulate(draw)
    totals = draw(5, 4, dtype=torch.float32)
    totals[:, 0] = transform(tile).logsumexp(1)
    return tile, targets, totals, transform


def rotate_and_store(draw: Draw) -> Arguments:
    rotation = Rotation(draw(4, 16), draw(4, 16), draw.norm(32), draw.norm(32))
    heads = draw(4, 8, 32).split([4, 2, 2], 1)
    return *heads, rotation, draw(4, 2, 144, 32), draw(4, 2, 144, 32), draw.rows()


def attend(draw: Draw) -> Arguments:
    cache = LayerKV(draw(2, 2, 160, 32), draw(2, 2, 160, 32), draw(4, 2, 144, 32), draw(4, 2, 144, 32))
    return draw(4, 4, 32), cache, draw.rows(), SoftmaxParams(0.2, 143, 5.0, draw(4)), draw(4, 4, 32)


def convolution_step(draw: Draw) -> Arguments:
    return draw(2, 300), draw(2, 300, 4), draw(300, 4), draw(300)


def delta_step(draw: Draw) -> Arguments:
    state = draw(2, 4, 16, 24, dtype=torch.float32)
    return draw(2, 2 * 2 * 16 + 4 * 24), draw(2, 4 * 26), state, DeltaWeights(draw(4), draw(4), draw.norm(24))


def sample(draw: Draw) -> Arguments:
    allowed_from = draw.integers([0, 0, NEVER, 0, 2] * 1000)
    metadata = SamplingMetadata(
        allowed_from, penalty=1.3, temperature=0.8, top_k=40, top_p=0.9, min_p=0.01, logprob_temperature=0.7
    )
    uniform = torch.tensor([0.05, 0.5, 0.97], dtype=torch.float64, device=draw.device)
    return 2 * draw(3, 5000), uniform, metadata, draw.integers([0, 1, 2]), draw(3, 5000) > 0
