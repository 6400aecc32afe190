"""The Whisper reward, with real weights and synthesised speech."""

import shutil
import subprocess

import numpy as np
import pytest

from fastmm.media.audio import load_audio
from fastmm.speech import HttpScorer, Intelligibility
from support.processes import start_python

RIGHT, WRONG = "The weather is very nice today.", "Please bring me three green apples."
needs_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")


def spoken(text):
    wav = subprocess.run(["espeak-ng", "-s", "140", "--stdout", text], capture_output=True, check=True).stdout
    return load_audio(wav, 24_000, 60).samples


@needs_espeak
def test_speech_of_the_right_sentence_ranks_above_speech_of_a_wrong_one():
    reward = Intelligibility("openai/whisper-tiny", "english")
    right, wrong = spoken(RIGHT), spoken(WRONG)
    scores = reward([RIGHT, RIGHT, WRONG, WRONG], [right, wrong, wrong, right], 24_000)
    assert min(scores[::2]) > 0.7 and max(scores[1::2]) < 0.4
    late = np.concatenate([right, np.zeros(30 * 24_000, np.float32), wrong])  # past Whisper's window
    assert "apples" in reward.transcribe([late], 24_000, "english")[0]


@needs_espeak
def test_one_command_offers_that_reward_over_the_protocol():
    server = start_python(
        "-m", "fastmm", "scorer", "--model", "openai/whisper-tiny", "--port", "0", HF_HUB_VERBOSITY="error"
    )
    try:
        reward = HttpScorer(server.stdout.readline().split()[-1])
        right, wrong = reward([RIGHT] * 2, [spoken(RIGHT), spoken(WRONG)], 24_000, language=["English"] * 2)
    finally:
        server.kill()
        server.communicate()
    assert right > 0.7 > 0.4 > wrong
