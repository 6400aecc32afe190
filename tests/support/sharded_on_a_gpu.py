"""FSDP2's update on one real card, beside a plain run's: in a world of one over NCCL, or of two over gloo.

PYTHONPATH=tests python -m support.sharded_on_a_gpu 1
"""

import sys
import tempfile
import traceback
from pathlib import Path

import torch

from support import oracle, sharded, tiny_models
from support.pairs import in_a_pair
from support.sharded import Case

CASES = {
    "GRPO, fp32": Case(settings={"beta": 0.1}),
    "SFT in full, fp32": Case("sft", (2, 1, 0, 0, 3, 1, 0, 0), is_full=True, settings={"max_grad_norm": 0.05}),
    "GRPO, shards on the host": Case(settings={"beta": 0.1}, fsdp_config={"cpu_offload": True}),
    "GRPO, 4 bits, bf16": Case(loading={"dtype": torch.bfloat16, "load_in_4bit": True}, settings={"bf16": True}),
    "GRPO in full, fp16": Case(is_full=True, settings={"fp16": True, "max_steps": 3}),
}


def updates(folder, techniques, backend=None):
    if backend:
        torch.distributed.init_process_group(backend)
    found = {}
    for name, case in CASES.items():
        for technique in techniques:
            try:
                found[name, technique] = sharded.update(case, folder, technique)
            except Exception:  # noqa: BLE001
                found[name, technique] = traceback.format_exc(-6)
    return found


if __name__ == "__main__":
    count = int(sys.argv[1])
    folder = Path(tempfile.mkdtemp(), "model")
    tiny_models.build("qwen2_5_vl", folder)
    backend = "nccl" if count == 1 and torch.cuda.is_available() else "gloo"
    techniques = ("gathered", "sharded")
    first, *_ = in_a_pair(updates, str(folder), techniques, backend, count=count, packages=[folder], timeout=150)
    if first.result is None:
        sys.exit(first.printed[-4000:])
    alone = updates(str(folder), [None])
    for (name, technique), change in first.result.items():
        failure = next((result for result in (change, alone[name, None]) if isinstance(result, str)), None)
        print(f"{name}, {technique}: {failure or oracle.relative_error(change, alone[name, None])}")
