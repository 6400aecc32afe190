"""Text-only SFT in today's spellings, with or without fastmm. Prints the losses.

python -m support.sft_script CHECKPOINT [fastmm]
"""

import sys
import tempfile
from importlib import import_module

import peft
import transformers
from datasets import Dataset

from support import oracle

if __name__ == "__main__":
    if sys.argv[2:]:
        import_module("fastmm")
    from trl import SFTConfig, SFTTrainer

    transformers.set_seed(0)
    model, tokenizer = oracle.load_plain(sys.argv[1])
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
    rows = Dataset.from_list([{"text": "Count" + " on" * number} for number in range(12)])
    settings = {"max_length": 24, "logging_steps": 1, "learning_rate": 0.01, "per_device_train_batch_size": 3}
    args = SFTConfig(tempfile.mkdtemp(), max_steps=4, warmup_steps=2, use_cpu=True, report_to="none", **settings)
    trainer = SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    assert ("fastmm" in sys.modules) == bool(sys.argv[2:])
    print("\n", [log["loss"] for log in trainer.state.log_history[:-1]])
