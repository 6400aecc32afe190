"""Qwen3-TTS's code predictor, on a model with random weights that needs no checkpoint."""

import pytest
import torch

from fastmm.models.qwen3_tts.configuration import Qwen3TTSConfig
from fastmm.models.qwen3_tts.modeling import Qwen3TTSForConditionalGeneration
from support.makers import settings

pytestmark = pytest.mark.every_family


@torch.no_grad()
def tiny_model(kind):
    torch.manual_seed(0)
    published, _ = settings(kind, large=False, first_special=264)
    model = Qwen3TTSForConditionalGeneration(Qwen3TTSConfig(**published))
    for weight in model.predictor.parameters():
        if weight.ndim > 1:  # at the stock scale, attention adds almost nothing
            weight.normal_(std=weight.shape[1] ** -0.5)
    return model.eval()


@pytest.mark.parametrize("kind", ["base", "custom_voice"])  # the second's predictor is narrower than its talker
@torch.no_grad()
def test_cached_codes_equal_those_of_an_uncached_pass_over_the_frame(kind):
    model = tiny_model(kind)
    hidden, first = torch.randn(3, 64), torch.tensor([1, 7, 30])
    cached = []

    def draw(number, logits):
        cached.append(logits)
        return logits.argmax(1)

    frames = model.complete_frames(hidden, first, draw)
    assert torch.equal(frames[:, 0], first)
    codes = frames[:, 1:]

    predictor = model.predictor
    frame = [hidden, model.talker.model.codec_embedding(first)]
    frame += [table(code) for table, code in zip(predictor.model.codec_embedding, codes.T, strict=True)]
    inputs = predictor.small_to_mtp_projection(torch.stack(frame, 1))
    states = predictor.model(inputs_embeds=inputs, use_cache=False).last_hidden_state
    uncached = torch.stack([head(states[:, 1 + at]) for at, head in enumerate(predictor.lm_head)], 1)
    torch.testing.assert_close(torch.stack(cached, 1), uncached, atol=1e-4, rtol=1e-4)
    assert codes.shape == (3, 15) and torch.equal(codes, uncached.argmax(2))


def test_a_decoder_that_swallows_its_cache_is_an_error(monkeypatch):
    model = tiny_model("base")
    forward = model.predictor.model.forward
    monkeypatch.setattr(
        model.predictor.model, "forward", lambda inputs_embeds, **_: forward(inputs_embeds=inputs_embeds)
    )
    with pytest.raises(RuntimeError, match="did not fill the cache"):
        model.complete_frames(torch.randn(1, 64), torch.tensor([1]), lambda _, logits: logits.argmax(1))
