import gc
from collections import Counter
from unittest import mock

import peft
import pytest
import torch
import transformers

from fastmm import FastModel
from fastmm.kernels import layer_ops, lora
from fastmm.models.layers import fused, norms, projections
from support import oracle
from support.data import image_rows
from support.runs import load, make_trainer, nudge, one_step, trainable


def load_4bit(folder, dtype=torch.float32, **settings):
    model, processor = FastModel.from_pretrained(folder, dtype=dtype)
    model = FastModel.get_peft_model(model, r=4, lora_alpha=6, **settings)
    nudge(model, 1)
    return model, processor


def assert_exact_beside_bitsandbytes(folder, rows, model, processor, **settings):
    plain = {"quantization_config": model.config.quantization_config, "device_map": "cpu"}
    # On some CPUs, bitsandbytes would repack the oracle's weights for inference, and compute with them in bf16.
    with mock.patch("bitsandbytes.nn.modules.has_avx512bf16", return_value=False):
        one_step(folder, *rows, model=model, processor=processor, plain=plain, **settings).assert_exact()


@pytest.fixture
def projected(monkeypatch):
    """Counts the kernel's calls, by (projections stacked, gated, with gradients)."""
    calls = Counter()

    def counting(x, projections, activation=None):
        calls[len(projections), activation is not None, torch.is_grad_enabled()] += 1
        return lora.project(x, projections, activation)

    monkeypatch.setattr(fused, "project", counting)
    return calls


@pytest.mark.parametrize(
    "family", [pytest.param("qwen2_5_vl", marks=pytest.mark.every_family), "qwen3_5", "gemma3", "gemma3n", "smolvlm"]
)
def test_a_4_bit_step_through_the_kernels_equals_bitsandbytes_and_peft(checkpoint, projected, family):
    model, processor = load_4bit(checkpoint(family))
    assert_exact_beside_bitsandbytes(checkpoint(family), image_rows(2, 1), model, processor)
    assert projected[3, False, True] and projected[3, False, False]  # q, k and v at once, in training and in sampling
    assert family == "gemma3n" or (projected[2, False, True] and projected[1, True, True])
    assert type(model) is peft.PeftModelForCausalLM


def test_the_kernels_outlast_a_switch_of_mode(checkpoint, projected, monkeypatch):
    backward = mock.Mock(wraps=layer_ops.rms_norm_backward)
    monkeypatch.setattr(norms, "rms_norm_backward", backward)
    model, _ = load_4bit(checkpoint("tied"), use_gradient_checkpointing=False)
    model.train().eval().train()(torch.arange(9)[None]).logits.sum().backward()
    assert projected[1, True, True] == 2
    assert backward.call_count >= 2 * 4  # four norms a layer and a last one; the very first may need no gradient


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"use_dora": True}, "DoRA"), ({"lora_dropout": 0.1}, "dropout"), ({}, "several active adapters")],
)
def test_what_the_kernels_do_not_cover_runs_through_peft_with_one_notice(checkpoint, projected, said, settings, reason):
    model, _ = load_4bit(checkpoint("llama"), use_gradient_checkpointing=False, **settings)
    if not settings:
        model.add_adapter("second", peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
        model.base_model.set_adapter(["default", "second"])
    ids = torch.arange(40)[None]
    torch.manual_seed(0)
    found = model.train()(ids).logits
    assert not projected and len(said) == 1 and reason in said[0]
    for module in model.modules():
        vars(module).pop("forward", None)
    torch.manual_seed(0)
    assert torch.equal(found, model(ids).logits)


@pytest.mark.parametrize("change", ["add", "unload"])
def test_the_kernels_follow_when_peft_replaces_layers(checkpoint, change):
    model, _ = load_4bit(checkpoint("llama"), target_modules=["q_proj", "up_proj"])
    if change == "add":
        model.add_adapter("wider", peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
        model.set_adapter("wider")
    else:
        model = model.unload()
    ids = torch.arange(40)[None]
    found = model.eval()(ids).logits
    for module in model.modules():
        vars(module).pop("forward", None)
    torch.testing.assert_close(found, model(ids).logits)


def test_an_mlp_that_does_more_than_gating_is_not_fused(checkpoint):
    mlp = load_4bit(checkpoint("gemma3n"))[0].get_base_model().get_decoder().layers[1].mlp
    vars(mlp).pop("forward", None)
    for sparsity, expected in ((0.0, "gelu_tanh"), (0.95, None)):
        mlp.activation_sparsity = sparsity
        assert projections.gated_activation(mlp) == expected


@pytest.mark.every_family
def test_evaluating_or_generating_changes_neither_gradients_nor_the_state_dict(checkpoint, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)  # where it would repack the weights
    model, _ = load_4bit(checkpoint("llama"))
    ids = torch.arange(20)[None]

    def state():
        weights = [weight for weight in model.train().parameters() if weight.requires_grad]
        stored = {name: value.clone() for name, value in model.state_dict().items()}
        return torch.autograd.grad(model(ids, labels=ids).loss, weights), stored

    before = state()
    FastModel.for_inference(model).generate(ids[:, :3], max_new_tokens=3)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


@pytest.mark.every_family
def test_fp16_has_fp32_adapters_and_a_working_gradient_scaler(checkpoint):
    changes = []
    for scale in (2.0**40, 2.0**10, 1.0):
        model, processor = load_4bit(checkpoint("qwen2_5_vl"), torch.float16, modules_to_save=["lm_head"])
        assert {weight.dtype for weight in trainable(model).values()} == {torch.float32}
        trainer = make_trainer(model, processor, image_rows(2)[0], fp16=True, use_cpu=model.device.type == "cpu")
        before = trainable(model)
        if trainer.accelerator.scaler is None:  # accelerate makes one only on a GPU
            trainer.accelerator.native_amp = True
        trainer.accelerator.scaler = torch.amp.GradScaler(model.device.type, init_scale=scale)
        trainer.train()
        assert trainer.fastmm.policy.path == "shared"
        changes.append({name: weight - before[name] for name, weight in trainable(model).items()})
    assert not any(change.any() for change in changes[0].values())  # overflowed, and was skipped
    assert oracle.relative_error(changes[1], changes[2]) < 0.02


@pytest.mark.parametrize("beta", [0.0, 0.5])
def test_resuming_gives_the_rows_samples_and_weights_of_an_unbroken_run(checkpoint, tmp_path, beta):
    def trainer():
        settings = {"max_steps": 5, "optim": "adamw_8bit", "learning_rate": 0.01, "shuffle_dataset": True, "beta": beta}
        rows = image_rows(1, 2, 1)[0]
        return make_trainer(
            *load_4bit(checkpoint("llava")), rows, output_dir=tmp_path, save_strategy="steps", save_steps=2, **settings
        )

    unbroken = trainer()
    unbroken.train()
    resumed = trainer()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert resumed.reward_funcs[0].seen == unbroken.reward_funcs[0].seen[8:]
    torch.testing.assert_close(trainable(resumed.model), trainable(unbroken.model), rtol=0, atol=0)


@pytest.mark.slow
def test_memory_stays_flat_over_200_steps(checkpoint):
    model, processor = load(checkpoint("llava"), finetune_vision_layers=False, target_modules=["q_proj"])
    held = {}

    class Census(transformers.TrainerCallback):
        def on_step_end(self, args, state, *_, **__):
            if state.global_step in (20, 200):
                gc.collect()
                tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
                hooks = sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())
                held[state.global_step] = len(tensors), sum(tensor.nbytes for tensor in tensors), hooks

    settings = {
        "max_completion_length": 2,
        "generation_kwargs": {"min_new_tokens": 2},
        "num_generations": 2,
        "per_device_train_batch_size": 1,
    }
    make_trainer(
        model,
        processor,
        image_rows(1)[0] * 300,
        max_steps=200,
        beta=0.1,
        learning_rate=1e-3,
        extra={"callbacks": [Census]},
        **settings,
    ).train()
    assert all(late <= early for early, late in zip(held[20], held[200], strict=True)), held
