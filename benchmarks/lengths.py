"""The time and the peak memory of one GRPO step on rows of 2K and of 20K tokens.

    python benchmarks/lengths.py [TOKENS ...] [--layers N]

The first layers of SmolLM2-135M with LoRA, in fp32, with its context widened. Nine tenths of a row are the prompt, and
G=2. Each length runs in a process of its own, and its one step includes the first-use check.
"""

import argparse
import tempfile

import numpy as np
import torch
from measure import DEVICE, in_own_process, machine, peak_bytes, reset_peak, table
from workloads import SMOLLM, reward, text_prompt

PHASES = {"encode": "Prefill", "rollout": "Decoding", "policy": "Policy"}


def step(tokens: int, layers: int) -> list[str]:
    """Return the table's row for this length."""
    from fastmm import FastLanguageModel  # isort: skip
    from trl import GRPOConfig, GRPOTrainer

    model, tokenizer = FastLanguageModel.from_pretrained(
        SMOLLM, tokens, torch.float32, load_in_4bit=False, max_position_embeddings=tokens, num_hidden_layers=layers
    )
    model = FastLanguageModel.get_peft_model(model)
    completion = tokens // 10
    rows = [{"prompt": text_prompt(tokens - completion, tokenizer, np.random.default_rng(0))}]
    with tempfile.TemporaryDirectory() as folder:
        args = GRPOConfig(
            folder,
            max_steps=1,
            num_generations=2,
            per_device_train_batch_size=2,
            max_completion_length=completion,
            generation_kwargs={"min_new_tokens": completion},
            use_cpu=DEVICE == "cpu",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer = GRPOTrainer(model, reward, args, rows, processing_class=tokenizer)
        before = reset_peak()
        trainer.train()
    log = trainer.state.log_history[0]
    assert trainer.fastmm.policy.path == "shared" and log["completions/min_length"] == completion and log["grad_norm"]
    seconds = [f"{log[f'seconds/{name}']:.1f} s" for name in PHASES]
    return [f"{tokens:,}", *seconds, f"{before / 1e9:.2f} GB", f"{peak_bytes() / 1e9:.2f} GB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokens", nargs="*", type=int, default=[2048, 20_480])
    parser.add_argument("--layers", type=int, default=4, help="of its 30")
    options = parser.parse_args()
    rows = [in_own_process(step, tokens, options.layers) for tokens in options.tokens]
    print(machine(), table(("Tokens", *PHASES.values(), "Memory before", "Peak"), rows), sep="\n\n")


if __name__ == "__main__":
    main()
