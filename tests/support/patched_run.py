"""A program that uses fastmm, and prints as JSON what differs in other libraries after each stage."""

import contextlib
import json
import os
import sys
import tempfile

import av  # noqa: F401 - it installs an import hook of its own
import bitsandbytes  # noqa: F401
import datasets
import torch
from trl import GRPOTrainer, SFTConfig, SFTTrainer  # noqa: F401

from support import oracle, snapshots
from support.data import image_rows, text_rows


def train_sft(model, processor):
    args = SFTConfig(tempfile.mkdtemp(), max_steps=1, bf16=False, report_to="none", disable_tqdm=True)
    rows = datasets.Dataset.from_list([{"text": "Count on"}] * 2)
    SFTTrainer(model, args, train_dataset=rows, processing_class=processor.tokenizer).train()


def refusal(work):
    try:
        work()
    except RuntimeError as error:
        return f"{type(error).__name__}: {error}"
    return None


def main(folder):
    oracle.load_plain(folder)
    before = snapshots.snapshot()
    import fastmm
    from fastmm.utils import patching
    from support import runs

    report = {}

    def note(stage):
        changed = snapshots.differences(before, snapshots.snapshot())
        listed = [change.target for change in patching.changes() if change.status == "applied"]
        # A function that `from module import name` has copied is listed once, under that module.
        listed_functions = [changed[place] for place in listed if callable(changed.get(place))]
        unlisted = []
        for place, value in changed.items():
            table = "PIL.Image's formats" if place.startswith("PIL.Image.") else place.partition("[")[0]
            if place not in listed and table not in listed and not any(value is other for other in listed_functions):
                unlisted.append(place)
        reasons = {change.reason for change in patching.changes() if change.status == "applied"}
        report[stage] = {"changed": sorted(changed), "unlisted": sorted(unlisted), "reasons": sorted(reasons)}

    rows, meanings = image_rows(1)
    model, processor = runs.load(folder)
    runs.nudge(model, 1)
    policy = fastmm.Policy(model, processor)

    def use():
        (reply,) = fastmm.generate(model, processor, rows, max_new_tokens=4, progress=False)[0]
        with torch.no_grad():
            logprobs = policy.logprobs(policy.encode(rows), [[[5, 6, 7]]])[0][0]
        return reply.text, logprobs.tolist()

    report["result"] = use()
    if not patching.is_on():
        note("used")
        with tempfile.TemporaryDirectory() as adapter:
            model.save_lora(adapter)
            report["adapter's files"] = os.listdir(adapter)
        trainer = runs.make_trainer(*runs.load(folder), datasets.Dataset.from_list(text_rows(1)[0]), bf16=False)
    else:
        trainer = runs.make_trainer(model, processor, rows, learning_rate=0.0)
        trainer.train()
        train_sft(*runs.load(folder))
        note("used")
        fastmm.unpatch()
        report["result without patches"] = use()
        report["old trainer"] = [refusal(trainer.train), refusal(lambda: trainer.evaluate(rows))]
        runs.load(folder)
        note("unpatched")
    fastmm.patch()
    report["old trainer, patched again"] = refusal(trainer.train)
    runs.one_step(folder, rows, meanings, model=model, processor=processor).assert_exact()
    note("patched again")
    return report


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        result = main(sys.argv[1])
    print(json.dumps(result))
