"""The trainer, `evaluate` and `check` give a reward function the same reply, with its thinking and its coordinates."""

import pickle
from types import SimpleNamespace

import pytest
import torch

import fastmm
from fastmm import rewards
from fastmm.engine.engine import Engine
from fastmm.engine.types import Completion
from fastmm.media.sizes import BoxCoordinates
from fastmm.prompts.prompt import Prompt
from fastmm.rewards.completions import CompletionReader
from support.data import picture
from support.runs import load, make_trainer
from support.tiny_models import EOS

THINKS = rewards.pattern(r"^<think>\s*\S.*</think>\s*5$")
QUESTION = [{"role": "user", "content": "How many?"}]


def parsing(opening, closing):
    fields = {
        "reasoning_content": {"open": opening, "close": closing, "content": "text"},
        "content": {"close": EOS, "content": "text"},
    }
    return {"defaults": {"role": "assistant"}, "start_anchor": "assistant: ", "fields": fields}


@pytest.fixture
def given_by_each_caller(checkpoint, monkeypatch):
    """Make a model say `reply`, and return the arguments that a reward function gets from each caller."""

    def run(family, row, reply, prepare=lambda processor: None):
        model, processor = load(checkpoint(family))
        prepare(processor)
        tokens, seen = processor.tokenizer.encode(reply, add_special_tokens=False), []

        def generate(engine, prompts, *_, **__):
            return [Completion(list(tokens), None, finish_reason="stop") for _ in prompts]

        def listen(**arguments):
            seen.append(arguments)
            return [0.0] * len(arguments["prompts"])

        monkeypatch.setattr(Engine, "generate", generate)
        fastmm.evaluate(model, processor, [row], listen, max_new_tokens=64)
        fastmm.check([row], checkpoint(family), reward=listen, processor=processor, load_in_4bit=False)
        make_trainer(model, processor, [row], extra={"reward_funcs": listen}, max_completion_length=64).train()
        assert len(seen) == 3 and seen[0]["completions"][0] == seen[1]["completions"][0] == seen[2]["completions"][0]
        return seen

    return run


@pytest.mark.parametrize("schema", [None, parsing("<think>", "</think>")], ids=["plain", "parsed"])
@pytest.mark.parametrize(("reply", "expected"), [("Maybe 5", 0), (f"Maybe 7.</think>5{EOS}", 1)], ids=["cut", "whole"])
def test_thinking_that_the_template_opened_is_no_answer(given_by_each_caller, schema, reply, expected):
    def prepare(processor):
        processor.chat_template = processor.chat_template.replace("assistant: ", "assistant: <think>\n")
        processor.tokenizer.response_template = schema

    for arguments in given_by_each_caller("qwen3_vl", {"prompt": QUESTION, "answer": 5}, reply, prepare):
        assert set(rewards.number()(**arguments)) == set(THINKS(**arguments)) == {expected}


def test_a_parsers_own_thought_channel_is_left_aside_and_shown_to_a_pattern(given_by_each_caller):
    def prepare(processor):
        processor.tokenizer.response_template = parsing("(thought)", "(end)")

    row = {"prompt": QUESTION, "answer": 5}
    for arguments in given_by_each_caller("qwen3_vl", row, f"(thought)Or 7(end)5{EOS}", prepare):
        assert arguments["completions"][0] == [{"role": "assistant", "reasoning_content": "Or 7", "content": "5"}]
        assert set(rewards.exact_match()(**arguments)) == set(THINKS(**arguments)) == {1}


@pytest.mark.parametrize(
    ("family", "options", "reply"),
    [
        ("qwen2_5_vl", {"resized_width": 112, "resized_height": 56}, "[0, 28, 28, 56]"),
        ("qwen3_vl", {}, "[0, 500, 250, 1000]"),
        ("gemma4", {}, '[{"box_2d": [500, 0, 1000, 250]}]'),
        ("llava", {}, "[0, 100, 100, 200]"),
    ],
)
def test_a_box_is_read_in_the_coordinates_of_the_models_family(given_by_each_caller, family, options, reply):
    content = [{"type": "image", "image": picture(0, (400, 200)), **options}, {"type": "text", "text": "Where?"}]
    row = {"prompt": [{"role": "user", "content": content}], "answer": [0, 100, 100, 200]}
    for arguments in given_by_each_caller(family, row, reply):
        assert set(rewards.box_iou()(**arguments)) == {1}
        assert (set(rewards.box_iou(scale="pixels")(**arguments)) == {1}) == (family == "llava")
        assert (set(rewards.box_iou(scale=1000)(**arguments)) == {1}) == (family == "qwen3_vl")


def test_pixels_go_to_a_familys_coordinates_and_back():
    coordinates = BoxCoordinates.of(SimpleNamespace(model_type="gemma4"), None)
    assert coordinates.from_pixels([0, 100, 100, 200], (400, 200)) == [500, 0, 1000, 250]
    assert coordinates.to_pixels([500, 250], (400, 200)) == [100, 100]


@pytest.fixture(scope="module")
def read(checkpoint):
    """Read a completion of a tokenizer whose think tags are special, so that TRL's text lacks them."""
    model, processor = load(checkpoint("qwen3_vl"))
    processor.tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    reader, encode = CompletionReader(model.config, processor), processor.tokenizer.encode
    return lambda completion, text: reader.from_trl(completion, encode(text), Prompt(torch.tensor(encode("Hi"))))


def test_think_tags_that_are_special_tokens_are_seen_in_another_process_too(read):
    completions = pickle.loads(pickle.dumps([read("Or 75", "<think>Or 7</think>5")]))
    assert completions == ["Or 75"] and rewards.number()(completions, answer=[5]) == THINKS(completions) == [1]


@pytest.mark.parametrize(
    ("last", "text", "expected"),
    [
        ({"content": "5"}, "5", (1, 0)),
        ({"content": "5", "reasoning_content": "So"}, "<think>\nSo\n</think>\n\n5", (1, 1)),
        ({"content": "So 5"}, "<think>So 5", (0, 0)),
    ],
)
def test_of_a_conversation_only_the_last_turn_counts(read, last, text, expected):
    earlier = [{"role": "assistant", "content": "", "reasoning_content": "Zoom"}, {"role": "tool", "content": "7"}]
    completions = [read([*earlier, {"role": "assistant", **last}], f"<think>Zoom</think>call 7{text}")]
    assert (*rewards.number()(completions, answer=[5]), *THINKS(completions)) == expected


def test_a_reward_that_is_called_by_hand_goes_by_the_prompt_and_the_message():
    assert rewards.number()(["So 5"] * 2, answer=[5] * 2, prompts=["user: Hi\n<think>\n", "Use <think>. Hi"]) == [0, 1]
    messages = [[{"role": "assistant", "reasoning_content": "So", "content": content}] for content in ("5", "")]
    assert THINKS(messages) == [1, 0]
