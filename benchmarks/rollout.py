"""Decoding beside the bare weight products, and how a step grows with the group and with the prompt.

    python benchmarks/rollout.py [decoding] [scaling]

All with SmolLM2-135M in fp32 and LoRA of rank 16, on fastmm alone.
"""

import sys
import time
from dataclasses import replace

import torch
from measure import in_own_process, machine, seconds, table
from step import SMOLLM, WORKLOADS, compare

ROWS, PROMPT, TOKENS = 8, 500, 128


@torch.no_grad()
def decoding() -> str:
    from fastmm import FastModel
    from fastmm.engine.engine import Engine
    from fastmm.engine.generation.merged_weights import MergedWeights
    from fastmm.engine.generation.sampling_params import SamplingParams
    from fastmm.engine.phases import DECODE
    from fastmm.prompts.prompt import Prompt

    model, _ = FastModel.from_pretrained(SMOLLM, dtype=torch.float32, load_in_4bit=False)
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    inputs = {layer.in_features: torch.randn(ROWS, 1, layer.in_features, device=model.device) for layer in layers}
    plain = seconds(lambda: [layer(inputs[layer.in_features]) for layer in layers], 30)
    engine = Engine(FastModel.get_peft_model(model).eval())
    products = MergedWeights(engine.runner.structure, torch.float32).products
    folded = seconds(lambda: [one.output(0, inputs[one.layers[0].in_features].clone()) for one in products], 30)
    products.clear()

    prompt, times = Prompt(torch.randint(3, 9000, (PROMPT,))), []
    for _ in range(3):
        with engine.phases.running(DECODE):
            engine.generate([prompt] * ROWS, SamplingParams(TOKENS, (), 0))
        times.append(engine.phases.read()["rollout"] / TOKENS)
    start, ids = time.perf_counter(), prompt.ids.to(model.device).repeat(ROWS, 1)
    model.generate(input_ids=ids, max_new_tokens=1)
    middle = time.perf_counter()
    model.generate(input_ids=ids, max_new_tokens=1 + TOKENS, min_new_tokens=1 + TOKENS, do_sample=True, top_k=0)
    figures = {
        "The model's weight products alone": plain,
        "The folded weights' products alone": folded,
        "fastmm's decoding, with folding and sampling": sorted(times)[1],
        "transformers' generate": (time.perf_counter() - middle - (middle - start)) / TOKENS,
    }
    lines = [(name, f"{1000 * value:.0f} ms", f"{value / plain:.2f}x") for name, value in figures.items()]
    return table((f"One token for {ROWS} rows", "Time", "Of the weight products"), lines)


def scaling() -> str:
    base, lines = replace(WORKLOADS["text"], new_tokens=32), []
    for group, prompt in ((4, 200), (8, 200), (16, 200), (32, 200), (8, 2000)):
        found = compare(replace(base, group=group, prompt_tokens=prompt), 1, ["fastmm"])["fastmm"]
        lines.append((group, prompt, f"{found['step']:.1f} s", f"{found['peak'] / 1e9:.2f} GB"))
    return table(("G", "Prompt tokens", "Step", "Peak memory"), lines)


if __name__ == "__main__":
    parts = {"decoding": lambda: in_own_process(decoding), "scaling": scaling}
    print(machine(), *(parts[name]() for name in sys.argv[1:] or parts), sep="\n\n")
