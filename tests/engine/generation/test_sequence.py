import pytest
import torch

from fastmm.engine.engine import Engine
from fastmm.engine.generation.sampling_params import SamplingParams
from fastmm.engine.generation.sequence import StopChecker
from fastmm.prompts.prompt import Prompt
from support import oracle

STRINGS = ("a", "B", "7", "  ", "?", "x")


@pytest.mark.parametrize("other", [{}, {"typical_p": 0.99}], ids=["shared", "fallback"])
def test_a_row_ends_at_its_first_stop_string_and_says_why(checkpoint, said, other):
    model, tokenizer = oracle.load_plain(checkpoint("llama"))
    prompt = Prompt(torch.tensor(tokenizer.encode("Is it a box?")))  # which itself holds stop strings, and ends in one
    special = tuple(range(256, len(tokenizer)))
    sampling = SamplingParams(24, (), special[0], suppress_tokens=special, stop_strings=STRINGS, other=other)
    torch.manual_seed(0)
    completions = Engine(model).generate([prompt] * 16, sampling, tokenizer)

    def holds_one(tokens):
        return any(string in tokenizer.decode(tokens) for string in STRINGS)

    for completion in completions:
        assert not holds_one(completion.tokens[:-1])
        assert completion.finish_reason == ("stop" if holds_one(completion.tokens) else "length")
        assert completion.finish_reason == "stop" or len(completion.tokens) == 24
    assert {completion.finish_reason for completion in completions} == {"stop", "length"}
    assert any("slower generate" in line for line in said) == bool(other)


def test_rows_of_unequal_lengths_are_checked_together(checkpoint):
    _, tokenizer = oracle.load_plain(checkpoint("llama"))
    checker = StopChecker(SamplingParams(24, (), 0, stop_strings=("the end",)), tokenizer)
    texts = ["e", "he end", "and so to the end", "and the en"]
    prompts = [Prompt(torch.tensor(tokenizer.encode("t")))] * len(texts)
    assert checker.have_stopped(prompts, list(map(tokenizer.encode, texts))) == [False, True, True, False]
