import pytest
import torch
from trl import GRPOTrainer

from support.data import image_rows
from support.processes import python
from support.runs import Reward, config

QWEN = """
import sys, torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from fastmm import FastVisionModel
from support.data import image_rows

model, processor = FastVisionModel.from_pretrained(
    sys.argv[1], max_seq_length=55_000, dtype=torch.bfloat16, load_in_4bit=False, trust_remote_code=True,
    device_map="auto", attn_implementation="flash_attention_2", fast_inference=False,
)
model = FastVisionModel.get_peft_model(model)
args = GRPOConfig(
    "out", max_steps=2, num_generations=4, per_device_train_batch_size=1, gradient_accumulation_steps=4, beta=0.04,
    optim="adamw_8bit", use_cache=False, dataloader_num_workers=2, log_completions=True, max_completion_length=20_000,
    importance_sampling_level="sequence", loss_type="vespo", logging_steps=1, report_to="none",
)
reward = lambda completion_ids, **_: [float(len(ids)) for ids in completion_ids]
rows = Dataset.from_list(image_rows(2, 2)[0])
trainer = GRPOTrainer(model=model, processing_class=processor, reward_funcs=reward, args=args, train_dataset=rows)
trainer.train()
assert trainer.fastmm.policy.path == "shared"
assert [0 < log["grad_norm"] < float("inf") for log in trainer.state.log_history[:2]] == [True, True]
moved = [name for name, weight in model.named_parameters() if "lora_B.default" in name and weight.any()]
assert any("visual" in name for name in moved) and any("linear_attn" in name for name in moved)
"""


@pytest.mark.slow
def test_qwen3_5_with_two_images_at_batch_size_one(checkpoint, tmp_path):
    """Reported as "Image features and image tokens do not match, tokens: 596, features: 298"."""
    python("-c", QWEN, checkpoint("qwen3_5"), cwd=tmp_path)
    assert len(list((tmp_path / "out/completions").glob("*.parquet"))) == 2


def test_llava_by_name_with_several_images_and_a_model_that_favours_the_image_token(checkpoint):
    reward = Reward()
    args = config(beta=0.04, gradient_accumulation_steps=4, learning_rate=1e-3, max_steps=2)
    trainer = GRPOTrainer(model=checkpoint("llava"), reward_funcs=reward, args=args, train_dataset=image_rows(2, 3)[0])
    model, token = trainer.model, trainer.model.config.image_token_id
    model.lm_head.bias = torch.nn.Parameter(20.0 * (torch.arange(model.lm_head.out_features) == token))
    assert model(input_ids=torch.tensor([[5]])).logits.argmax() == token
    trainer.train()
    assert trainer.fastmm.policy.path == "shared" and trainer.state.log_history[0]["grad_norm"] > 0
    assert len(reward.seen) == 16 and not any(token in ids for _, ids, _ in reward.seen)
