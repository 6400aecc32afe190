"""The makers' own package is the oracle, on tiny random checkpoints in the published format."""

import pytest
import torch

from fastmm import FastModel
from fastmm.engine.engine import Engine
from fastmm.engine.generation.sampling_params import sampling_params
from fastmm.prompts.utterance import SpeechPromptBuilder
from fastmm.speech import speak
from support.makers import CASES, FRAMES, GREEDY
from support.processes import python
from support.runs import load, nudge

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def expected(speech_checkpoints):
    return torch.load(speech_checkpoints / "expected.pt")


def greedy_frames(model, prompt):
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    (done,) = Engine(model).generate([prompt], sampling_params(base, {**GREEDY, "max_new_tokens": FRAMES}))
    return [frame for frame in done.frames if frame[0] != base.end_code]


@pytest.mark.every_family
@pytest.mark.parametrize("name", CASES)
def test_the_speaker_vector_prompt_greedy_codes_and_waveform_are_the_makers(speech_checkpoints, expected, name):
    (kind, row), theirs = CASES[name], expected[name]
    model, tokenizer = FastModel.from_pretrained(speech_checkpoints / kind, dtype=torch.float32, load_in_4bit=False)
    prompt = SpeechPromptBuilder(tokenizer, model.config).utterance(row).encoded
    features = prompt.media.get("input_features")
    if kind == "base":
        torch.testing.assert_close(model.get_audio_features(features)[0], theirs["speaker"], atol=1e-4, rtol=1e-4)
    embedded = model.embed(prompt.ids[None], prompt.per_token_inputs["text_ids"][None], features)
    torch.testing.assert_close(embedded, theirs["prompt"], atol=1e-4, rtol=1e-4)
    assert greedy_frames(model, prompt) == theirs["codes"].tolist()
    (waveform,), rate = speak(model, tokenizer, [row], max_new_tokens=FRAMES, **GREEDY)
    assert rate == 24_000 and len(waveform) == 1920 * len(theirs["codes"])
    torch.testing.assert_close(torch.from_numpy(waveform), theirs["waveform"], atol=1e-4, rtol=0)


def test_a_long_utterance_is_decoded_as_the_makers_do(speech_checkpoints, expected):
    vocoder, theirs = load(speech_checkpoints / "base")[0].vocoder, expected["long"]
    torch.testing.assert_close(
        torch.from_numpy(vocoder.decode(theirs["codes"].tolist())), theirs["waveform"], atol=1e-4, rtol=0
    )
    frames = theirs["codes"][:4].clone()
    frames[0, 15] = (frames[0, 15] + 1) % 32
    assert abs(vocoder.decode(frames.tolist()) - theirs["waveform"][: 4 * 1920].numpy()).max() > 1e-3


@pytest.mark.parametrize("kind", ["4-bit LoRA, merged", "every weight"])
def test_the_export_loads_in_the_makers_package(speech_checkpoints, makers_python, expected, tmp_path, kind):
    full = kind == "every weight"
    model, tokenizer = FastModel.from_pretrained(speech_checkpoints / "base", dtype=torch.float32, full_finetuning=full)
    model = FastModel.get_peft_model(model)
    nudge(model, 0, size=0.1)
    if full:  # as a trainer saves it
        model.save_pretrained(tmp_path / "out")
        tokenizer.save_pretrained(tmp_path / "out")
    else:
        model.save_pretrained_merged(tmp_path / "out", tokenizer)
    python("-m", "support.makers", "speak", tmp_path / "out", tmp_path / "spoken.pt", executable=makers_python)
    theirs, untrained = torch.load(tmp_path / "spoken.pt")["logits"][0], expected["recording"]["logits"][0]
    prompt = SpeechPromptBuilder(tokenizer, model.config).utterance(CASES["recording"][1]).encoded
    ours = model(**prompt.inputs(model.device, torch.float32)).logits[0, -1]
    assert (theirs - ours).norm() < 0.01 * (ours - untrained).norm()
    again, _ = FastModel.from_pretrained(tmp_path / "out", dtype=torch.float32, load_in_4bit=False)
    assert greedy_frames(again, prompt) == torch.load(tmp_path / "spoken.pt")["codes"].tolist()
