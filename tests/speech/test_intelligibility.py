import pytest

from fastmm.speech.intelligibility import character_error_rate


@pytest.mark.parametrize(
    ("said", "heard", "rate"),
    [
        ("Hello, World!", "hello world", 0),
        ("I have twenty one cats", "I have 21 cats.", 0),
        ("kitten", "sitting", 3 / 6),
        ("go (now)", "go", 3 / 5),
        ("你好世界", "你好。", 2 / 4),
    ],
)
def test_the_character_error_rate(said, heard, rate):
    assert character_error_rate(said, heard) == pytest.approx(rate)
