"""Whole training steps on every GPU branch: Triton's kernels, graphs, and fp16 with the gradient scaler."""

import pytest
import torch

from fastmm import FastModel
from support import oracle
from support.data import image_rows, text_rows
from support.gpu_mode import gpu_mode, scale_gradients
from support.runs import make_trainer, nudge, one_step, trainable

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in is for machines without a GPU")

DECODING = {"product", "rms_norm", "rotate", "split", "merge", "convolution", "delta", "scaled_gate", "sample"}
TRAINING = {"gate_backward", "rms_norm_backward", "accumulate", "differentiate"}
SHORT = {"max_completion_length": 3, "num_generations": 2, "generation_kwargs": {"min_new_tokens": 3}}


def load_quantised(folder, bits, dtype=None):
    model, processor = FastModel.from_pretrained(folder, dtype=dtype, load_in_4bit=bits == 4, load_in_8bit=bits == 8)
    model = FastModel.get_peft_model(model, r=4, finetune_vision_layers=False)
    nudge(model, 1)
    return model, processor


@pytest.mark.slow
@pytest.mark.every_family
@pytest.mark.parametrize(
    ("bits", "dequantisation"), [(4, "four_bit"), pytest.param(8, "eight_bit", marks=pytest.mark.release)]
)
def test_a_t4s_run_trains_through_every_kernel(checkpoint, said, bits, dequantisation):
    def train():
        model, processor = load_quantised(checkpoint("qwen3_5"), bits, torch.float16)
        before = trainable(model)
        settings = {"fp16": True, "use_cpu": True, "max_steps": 2, "gradient_accumulation_steps": 1, **SHORT}
        # Among hundreds of equally likely tokens, fp16's rounding would move some draw to its neighbour.
        others = [token for token in range(model.config.get_text_config().vocab_size) if token not in range(40, 44)]
        settings["generation_kwargs"] = {"suppress_tokens": others}
        trainer = make_trainer(model, processor, image_rows(1, 0)[0], learning_rate=0.01, **settings)
        scaler = scale_gradients(trainer)
        trainer.train()
        assert trainer.fastmm.policy.path == "shared" and scaler.get_scale() == 2**8
        assert trainer.fastmm.policy.engine.scheduler.batch is None
        return trainer.reward_funcs[0].seen, {name: weight - before[name] for name, weight in trainable(model).items()}

    expected_samples, expected = train()
    with gpu_mode() as device:
        samples, change = train()
    assert {name.removesuffix("_kernel") for name in device.kernels} == {*DECODING, *TRAINING, dequantisation}
    assert device.captures == 2 and device.replays == 4 + 3  # and a check of each graph, and one in step 2
    assert not [line for line in said if "slow" in line]
    assert samples == expected_samples and oracle.relative_error(change, expected) < 0.02


@pytest.mark.slow
def test_a_4_bit_step_through_the_triton_kernels_is_exact(checkpoint):
    with gpu_mode() as device, pytest.MonkeyPatch.context() as patch:
        patch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)  # it would repack the oracle's weights
        model, tokenizer = load_quantised(checkpoint("llama"), 4, torch.float32)
        plain = {"quantization_config": model.config.quantization_config, "device_map": "cpu"}
        one_step(
            checkpoint("llama"), *text_rows(1), model=model, processor=tokenizer, plain=plain, **SHORT
        ).assert_exact()
    assert device.replays and device.kernels["four_bit_kernel"] and device.kernels["gate_backward_kernel"]


def test_a_resumed_run_equals_an_unbroken_one(checkpoint, tmp_path):
    def trainer():
        settings = {"max_steps": 4, "learning_rate": 0.1, "save_strategy": "steps", "save_steps": 2}
        parts = load_quantised(checkpoint("llava"), 4, torch.float32)
        return make_trainer(*parts, image_rows(2, 1, 0, 1)[0], output_dir=tmp_path, **settings)

    with gpu_mode(triton=False) as device:
        unbroken, resumed = trainer(), trainer()
        unbroken.train()
        resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert device.replays and resumed.reward_funcs[0].seen == unbroken.reward_funcs[0].seen[8:]
    torch.testing.assert_close(trainable(resumed.model), trainable(unbroken.model), rtol=0, atol=0)
