"""Several steps on scripted completions, which run the same with and without fastmm.

python -m support.scenarios FOLDERS_AS_JSON OUTPUT
"""

import json
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from datasets import Dataset

from support import oracle
from support.data import image_rows, text_rows

LOSSES = ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"]
SCENARIOS = {
    **{loss: {"loss_type": loss, "num_iterations": 2} for loss in LOSSES},
    "sequence level": {"loss_type": "grpo", "importance_sampling_level": "sequence", "num_iterations": 2},
    "one generation for two steps": {"steps_per_generation": 8},
    "two generations in a step": {"steps_per_generation": 2},
    "steps that straddle generations": {"steps_per_generation": 6, "num_iterations": 2},
    "entropy quantile and bonus": {"top_entropy_quantile": 0.5, "entropy_coef": 0.1},
    "truncated rows masked": {"mask_truncated_completions": True},
    "evaluation": {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 4},
    "experts": {"family": "experts"},
    "vllm": {"family": "llama", "vllm": True},
    "subclass with its own loss": {"gmpo": True, "num_iterations": 2},
}
FAMILIES = ["qwen2_5_vl", "experts", "llama"]


def scripted(trainer, rows):
    """Completions of 2 to 6 tokens, the longest ones cut short."""
    generator = torch.Generator().manual_seed(trainer.state.global_step * 100 + trainer._step)
    lengths = torch.randint(2, 7, (rows,), generator=generator).tolist()
    ids = [torch.randint(256, (length,), generator=generator).tolist() for length in lengths]
    return [row if len(row) == 6 else [*row[:-1], trainer.eos_token_ids[0]] for row in ids]


class FakeVLLM:
    """Answers as TRL's vLLM client does, with log-probs and candidate sets."""

    def __init__(self, trainer):
        self.trainer = trainer

    def sync_weights(self):
        pass

    def sleep(self):
        pass

    def generate(self, prompts, images, num_generations, profiler):
        ids = scripted(self.trainer, len(prompts))
        candidates = [[[token, (token + 1) % 256, (token + 9) % 256][: 2 + token % 2] for token in row] for row in ids]
        return prompts, ids, [[[-0.9]] * len(row) for row in ids], None, candidates


def run(folders, family="qwen2_5_vl", vllm=False, gmpo=False, **settings):
    from trl import GRPOConfig, GRPOTrainer
    from trl.experimental.gmpo import GMPOConfig, GMPOTrainer

    model, processor = oracle.load_plain(folders[family])
    getattr(processor, "tokenizer", processor).padding_side = "left"
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "k_proj", "v_proj", "qkv"], init_lora_weights=False)
    model = peft.get_peft_model(model, lora)
    rows = Dataset.from_list((image_rows(2, 1, 3, 1, 2, 2) if family == "qwen2_5_vl" else text_rows(6))[0])
    common = {
        "max_steps": 4,
        "num_generations": 4,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 4,
        "max_completion_length": 6,
        "beta": 0.1,
        "optim": "sgd",
        "learning_rate": 0.05,
        "bf16": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }

    class Scripted(GMPOTrainer if gmpo else GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            if vllm:
                return super()._generate_single_turn(prompt_ids, *args, **kwargs)
            return scripted(self, len(prompt_ids)), None, None

    trainer = Scripted(
        model,
        lambda completion_ids, **_: [float(sum(ids) % 7) for ids in completion_ids],
        args=(GMPOConfig if gmpo else GRPOConfig)(tempfile.mkdtemp(), **common | settings),
        train_dataset=rows,
        eval_dataset=rows.select(range(2)),
        processing_class=processor,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    if vllm:
        trainer.use_vllm, trainer.vllm_generation, trainer._last_loaded_step = True, FakeVLLM(trainer), -1
    before = {name: weight.detach().clone() for name, weight in model.named_parameters() if weight.requires_grad}
    trainer.train()
    change = {name: model.get_parameter(name).detach() - weight for name, weight in before.items()}
    return trainer, {"change": change, "logs": trainer.state.log_history}


if __name__ == "__main__":
    folders = json.loads(sys.argv[1])
    torch.save({name: run(folders, **settings)[1] for name, settings in SCENARIOS.items()}, Path(sys.argv[2]))
    assert "fastmm" not in sys.modules
