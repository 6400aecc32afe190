"""Repeated calls of `fastmm.generate` beside transformers' own `generate`, as in a notebook or a demo.

python benchmarks/calls.py [--model NAME] [--adapter] [--split]

Each side is timed from the PIL image to the decoded text. fastmm's first call, with its checks, is one of the six.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from statistics import median

import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from transformers import AutoModelForImageTextToText, AutoProcessor

import fastmm

TOKENS = 12
QUESTIONS = (
    "What is in this picture?",
    "Which colours do you see?",
    "Is it indoors or outdoors?",
    "What time of day is it?",
    "What is in the background?",
    "Write a caption for it.",
)
Ask = Callable[[Image.Image, str], str]


def conversation(picture: Image.Image, question: str) -> list[dict[str, object]]:
    return [{"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": question}]}]


def with_fastmm(name: str, has_adapter: bool, splits: bool) -> Ask:
    model, processor = fastmm.FastVisionModel.from_pretrained(name, load_in_4bit=False)
    processor.image_processor.do_image_splitting = splits
    if has_adapter:
        model = fastmm.FastVisionModel.get_peft_model(model, r=16)

    def ask(picture: Image.Image, question: str) -> str:
        rows = [{"prompt": conversation(picture, question)}]
        return fastmm.generate(model, processor, rows, 1, TOKENS, min_new_tokens=TOKENS, progress=False)[0][0].text

    return ask


def with_transformers(name: str, splits: bool) -> Ask:
    """On the plain model, which is no slower than with an adapter."""
    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype, device_map=device)
    processor = AutoProcessor.from_pretrained(name)
    processor.image_processor.do_image_splitting = splits

    def ask(picture: Image.Image, question: str) -> str:
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(conversation(picture, question), **options).to(device, model.dtype)
        output = model.generate(**inputs, max_new_tokens=TOKENS, min_new_tokens=TOKENS, do_sample=False)
        return processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    return ask


def seconds_in_turns(sides: Sequence[Ask], calls: Sequence[tuple[Image.Image, str]]) -> list[list[float]]:
    """Each side's time for each call. The sides take turns, so that a drift in the machine's speed hits both."""
    seconds: list[list[float]] = [[] for _ in sides]
    for call in calls:
        replies = set()
        for ask, own in zip(sides, seconds, strict=True):
            start = time.perf_counter()
            replies.add(ask(*call))
            own.append(time.perf_counter() - start)
        if len(replies) > 1:
            print(f"The replies differ: {sorted(replies)}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--adapter", action="store_true", help="give fastmm's model LoRA, in its encoder too")
    parser.add_argument("--split", action="store_true", help="cut each picture into tiles, as SmolVLM does by default")
    options = parser.parse_args()
    first, second = map(Image.fromarray, load_sample_images().images)  # two photographs of 640 x 427
    others = [second, second.rotate(180), first.rotate(180)]
    sides = [
        with_transformers(options.model, options.split),
        with_fastmm(options.model, options.adapter, options.split),
    ]
    sides[0](first.rotate(90), QUESTIONS[0])  # the process's own start-up is neither side's

    same = map(sum, seconds_in_turns(sides, [(first, question) for question in QUESTIONS]))
    new = map(median, seconds_in_turns(sides, [(picture, QUESTIONS[0]) for picture in others]))
    print("| Calls | transformers | fastmm | Speed-up |\n|---|---|---|---|")
    for label, (theirs, ours) in {"six questions on one picture": same, "one on a new picture": new}.items():
        print(f"| {label} | {theirs:.2f} s | {ours:.2f} s | {theirs / ours:.2f}x |")


if __name__ == "__main__":
    main()
