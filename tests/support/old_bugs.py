"""The three reported bugs, with or without fastmm. Prints what became of each, as JSON.

python -m support.old_bugs QWEN_CHECKPOINT LLAVA_CHECKPOINT [fastmm]
"""

import json
import sys
import tempfile
from importlib import import_module

import torch
import transformers
from datasets import Dataset

from support import oracle
from support.data import image_rows, picture, user

TEXT = "What is here?"


def flattening(processor):
    """The workaround that gets several images per row into TRL 0.20, which wraps each cell in one more list."""

    def flat(item):
        return [leaf for inner in item for leaf in flat(inner)] if isinstance(item, list) else [item]

    class Flattening(type(processor)):
        def __call__(self, images=None, **options):
            return super().__call__(images=images and flat(images), **options)

    processor.__class__ = Flattening
    return processor


def update_error(folder, rows, meanings, adapt=lambda processor: processor):
    """One step of TRL's trainer on a plain model, against the oracle's gradient."""
    from trl import GRPOConfig, GRPOTrainer

    (model, processor), (twin, _) = oracle.load_plain(folder), oracle.load_plain(folder)
    seen = []

    def reward(completion_ids, number, **_):
        seen.extend(zip(number, completion_ids, map(float, range(len(number))), strict=True))
        return [value for *_, value in seen]

    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "num_generations": 2}
    settings |= {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, "max_steps": 1, "loss_type": "dr_grpo"}
    settings |= {"generation_kwargs": {"suppress_tokens": list(range(256, len(processor.tokenizer)))}, "bf16": False}
    args = GRPOConfig(tempfile.mkdtemp(), max_completion_length=4, beta=0.1, report_to="none", **settings)
    GRPOTrainer(model, reward, args, Dataset.from_list(rows), processing_class=adapt(processor)).train()
    change = {name: twin.get_parameter(name).detach() - weight.detach() for name, weight in model.named_parameters()}
    samples = [(oracle.encode(processor, meanings[number]), ids, value) for number, ids, value in seen]
    return oracle.relative_error(change, oracle.gradient(twin, None, samples, group=2, beta=0, row_length=4))


def slicing(qwen, llava):
    """LLaVA has one entry of pixel_values for each image, and TRL takes one for each row."""
    return update_error(llava, *image_rows(2, 2))


def alignment(qwen, llava):
    """Qwen has one entry of image_grid_thw for each image. Here the rows have two each, of different sizes."""
    pairs = [[picture(0, (60, 90)), picture(1, (120, 50))], [picture(2), picture(3, (30, 100))]]
    slots = [user({"type": "image"}, {"type": "image"}, TEXT)]
    column = "image" if import_module("trl").__version__ < "0.24" else "images"  # the only one that it reads
    rows = [{"prompt": slots, column: pair, "number": number} for number, pair in enumerate(pairs)]
    return update_error(qwen, rows, [[user(*pair, TEXT)] for pair in pairs], flattening)


def mask(qwen, llava):
    """The share of tokens that a static cache changes, in a padded batch."""
    model, processor = oracle.load_plain(qwen, attn_implementation="sdpa")
    model.config.text_config._attn_implementation = "sdpa"
    processor.tokenizer.padding_side = "left"
    inputs = oracle.encode(processor, image_rows(2, 1)[1], padding=True)
    usual = model.generate(**inputs, max_new_tokens=5, do_sample=False)
    static = model.generate(**inputs, max_new_tokens=5, do_sample=False, cache_implementation="static")
    return float((usual != static).float().mean())


if __name__ == "__main__":
    if sys.argv[3:]:
        import_module("fastmm")
    transformers.set_seed(0)
    torch.set_num_threads(1)
    results = {}
    for bug in (slicing, alignment, mask):
        try:
            results[bug.__name__] = bug(*sys.argv[1:3])
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            results[bug.__name__] = f"{type(error).__name__}: {error}"
    assert ("fastmm" in sys.modules) == bool(sys.argv[3:])
    print("\n" + json.dumps(results))
