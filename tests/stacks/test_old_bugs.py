"""Each bug shows on the unpatched stack that has it, and is gone with fastmm."""

import json

import pytest
import torch
import transformers as tf
import trl

from support import oracle
from support.data import image_rows
from support.processes import python
from support.runs import one_step

pytestmark = pytest.mark.reported_bug

KNOWN = {
    "0.20.0": {
        "slicing": "",
        "alignment": "Image features and image tokens do not match",
        "mask": "torch.finfo() requires a floating point input type",
    },
    "0.24.0": {"slicing": "Image features and image tokens do not match"},
}
has_the_mask_bug = pytest.mark.skipif(not tf.__version__.startswith("4.53."), reason="only transformers 4.53 has it")


@pytest.mark.slow
@pytest.mark.skipif(trl.__version__ not in KNOWN, reason="these are bugs of the older stacks")
def test_the_reported_bugs_show_without_fastmm_and_not_with_it(checkpoint):
    command = ("-m", "support.old_bugs", checkpoint("qwen2_5_vl"), checkpoint("llava"))
    stock, ours = (json.loads(python(*command, *extra).splitlines()[-1]) for extra in ([], ["fastmm"]))
    print(stock, ours)
    for bug, message in KNOWN[trl.__version__].items():
        assert message in stock[bug] if message else stock[bug] > 0.1, (bug, stock[bug])
    assert all(isinstance(error, float) and error < 1e-4 for error in ours.values()), ours


def qwen2_vl(config):
    vision = {"embed_dim": 32, "depth": 1, "num_heads": 2, "hidden_size": config.hidden_size}
    settings = {**config.to_dict(), "vision_config": vision, "text_config": None}
    return tf.Qwen2VLModel(tf.Qwen2VLConfig(**{key: value for key, value in settings.items() if key != "model_type"}))


def glm4v(config):
    vision = {"hidden_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 64, "intermediate_size": 64}
    vision["temporal_patch_size"] = 2
    text = {key: getattr(config, key) for key in ("vocab_size", "hidden_size", "num_attention_heads", "rope_scaling")}
    text |= {"num_hidden_layers": 1, "intermediate_size": 64, "pad_token_id": 0}
    return tf.Glm4vModel(tf.Glm4vConfig(text, vision, image_token_id=config.image_token_id))


@has_the_mask_bug
@pytest.mark.parametrize("build", [qwen2_vl, lambda config: tf.Qwen2_5_VLModel(config), glm4v], ids=["2", "2.5", "glm"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.int64, torch.float32])
def test_positions_from_a_4d_mask_equal_those_from_a_2d_mask(checkpoint, build, dtype):
    plain, processor = oracle.load_plain(checkpoint("qwen2_5_vl"))
    processor.tokenizer.padding_side = "left"
    inputs = oracle.encode(processor, image_rows(2, 1)[1], padding=True)
    model, positions = build(plain.config), []
    model.language_model.register_forward_pre_hook(
        lambda _, __, kwargs: positions.append(kwargs["position_ids"]), with_kwargs=True
    )
    flat = inputs["attention_mask"]
    square = flat[:, None, None, :].expand(-1, 1, flat.shape[1], -1).tril()
    square = (1.0 - square) * torch.finfo(dtype).min if dtype.is_floating_point else square.to(dtype)
    for mask in (flat, square):
        model(**{**inputs, "attention_mask": mask})
    assert not flat.all() and torch.equal(*positions)


def test_the_trainer_samples_with_a_static_cache(checkpoint):
    step = one_step(checkpoint("qwen2_5_vl"), *image_rows(2, 1), cache_implementation="static")
    assert step.error < 1e-4 and step.trainer.fastmm.policy.path == "shared"
