"""Decoding beside the bare weight products, and how a step grows with the group and with the prompt.

    python benchmarks/rollout.py [decoding] [scaling]

All with SmolLM2-135M in fp32 and LoRA of rank 16, on fastmm alone.
"""

import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from measure import DEVICE, in_own_process, machine, median_seconds, table, time_once
from peft import PeftModel
from step import compare
from torch import Tensor, nn
from workloads import SMOLLM, WORKLOADS

from fastmm import FastModel
from fastmm.engine.engine import Engine
from fastmm.engine.generation.fusion.decode_weights import DecodeWeights
from fastmm.engine.generation.sampling_params import SamplingParams
from fastmm.prompts.prompt import Prompt
from fastmm.utils.phases import DECODE

ROWS, PROMPT, TOKENS = 8, 500, 128


@torch.no_grad()
def decoding() -> str:
    base, _ = FastModel.from_pretrained(SMOLLM, dtype=torch.float32, load_in_4bit=False)
    layers = [(module, module.in_features) for module in base.modules() if isinstance(module, nn.Linear)]
    products = product_seconds(layers)
    model = FastModel.get_peft_model(base).eval()
    engine = Engine(model)
    prompt = Prompt(torch.randint(3, 9000, (PROMPT,)))
    merged = merged_product_seconds(engine)
    figures = {
        "The merged weights' products alone": merged,
        "The model's own weight products alone": products,
        "fastmm's decoding, with merging and sampling": fastmm_token_seconds(engine, prompt),
        "transformers' generate": transformers_token_seconds(model, prompt),
    }
    lines = []
    for name, seconds in figures.items():
        lines.append((name, f"{1000 * seconds:.0f} ms", f"{seconds / merged:.2f}x"))
    return table((f"One token for {ROWS} rows", "Time", "Over the merged products"), lines)


def product_seconds(products: Sequence[tuple[Callable[[Tensor], Tensor], int]]) -> float:
    """The time to apply each product once, to one token of each row. Each comes with the width of its input."""
    inputs = {width: torch.randn(ROWS, 1, width, device=DEVICE) for _, width in products}

    def apply_all() -> None:
        for multiply, width in products:
            multiply(inputs[width])

    return median_seconds(apply_all, 30)


def merged_product_seconds(engine: Engine) -> float:
    merged = DecodeWeights(engine.runner.structure, torch.float32)
    return product_seconds([(product.multiply, product.layers[0].in_features) for product in merged.products.values()])


def fastmm_token_seconds(engine: Engine, prompt: Prompt) -> float:
    times = []
    for _ in range(3):
        with engine.phases.running(DECODE):
            engine.generate([prompt] * ROWS, SamplingParams(TOKENS, (), 0))
        times.append(engine.phases.read()["rollout"] / TOKENS)
    return statistics.median(times)


def transformers_token_seconds(model: PeftModel, prompt: Prompt) -> float:
    generate = partial(model.generate, input_ids=prompt.ids.to(DEVICE).repeat(ROWS, 1))
    prefill = time_once(lambda: generate(max_new_tokens=1))
    whole = time_once(lambda: generate(max_new_tokens=1 + TOKENS, min_new_tokens=1 + TOKENS, do_sample=True, top_k=0))
    return (whole - prefill) / TOKENS


def scaling() -> str:
    lines = []
    for group, prompt_tokens in ((4, 200), (8, 200), (16, 200), (32, 200), (8, 2000)):
        workload = replace(WORKLOADS["text"], new_tokens=32, group=group, prompt_tokens=prompt_tokens)
        result = compare(workload, 1, ["fastmm"])["fastmm"]
        lines.append((group, prompt_tokens, f"{result.step:.1f} s", f"{result.peak / 1e9:.2f} GB"))
    return table(("G", "Prompt tokens", "Step", "Peak memory"), lines)


def main() -> None:
    parts: dict[str, Callable[[], str]] = {"decoding": partial(in_own_process, decoding), "scaling": scaling}
    print(machine())
    for name in sys.argv[1:] or parts:
        print(f"\n{parts[name]()}")


if __name__ == "__main__":
    main()
