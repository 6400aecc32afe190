"""A script of the kind that users ran on the first release, which had no `fastmm train`.

python -m support.older_runs MODEL OUTPUT_DIR [NUM_ITERATIONS]
"""

import sys

from fastmm import FastModel

ASK = [{"role": "user", "content": "How many?"}]
ROWS = [{"prompt": ASK, "image": "cat.png", "answer": number} for number in range(4)]
SETTINGS = {
    "max_steps": 4,
    "save_steps": 1,
    "learning_rate": 0.01,
    "num_generations": 4,
    "per_device_train_batch_size": 4,
    "max_completion_length": 4,
    "logging_steps": 1,
    "seed": 5,
}


def varied(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def trainer(model_name, output_dir, num_iterations=1):
    from trl import GRPOConfig, GRPOTrainer

    model, processor = FastModel.from_pretrained(model_name, load_in_16bit=True)
    args = GRPOConfig(output_dir, **SETTINGS, num_iterations=int(num_iterations), report_to="none")
    return GRPOTrainer(FastModel.get_peft_model(model, r=2), varied, args, ROWS, processing_class=processor)


if __name__ == "__main__":
    trainer(*sys.argv[1:]).train()
