"""A user's whole run: load, LoRA, train, save, reload and merge, and then again with TRL's own `peft_config`.

python -m support.whole_run CHECKPOINT [MODULE ...]

Each MODULE is imported before fastmm. Files go to the working folder.
"""

import sys
from importlib import import_module


def main(folder, *imported_first):
    for name in imported_first:
        import_module(name)

    from fastmm import FastModel

    # isort: split
    import peft
    import torch
    import transformers

    from support import oracle
    from support.data import text_rows
    from support.runs import make_trainer, trainable

    def train(model, tokenizer, **extra):
        trainer = make_trainer(model, tokenizer, text_rows(1)[0], beta=0.1, extra=extra)
        before = trainable(trainer.model)
        trainer.train()
        assert oracle.relative_error(trainable(trainer.model), before) > 0
        return trainer

    model, tokenizer = FastModel.from_pretrained(folder, dtype=torch.float32)
    trainer = train(FastModel.get_peft_model(model), tokenizer)
    trainer.save_model("adapter")
    model, tokenizer = FastModel.from_pretrained("adapter", dtype=torch.float32)
    torch.testing.assert_close(trainable(model), trainable(trainer.model), rtol=0, atol=0)
    model.save_pretrained_merged("merged", tokenizer)

    # PEFT asks about torchao only for a layer that bitsandbytes has not quantised.
    transformers.logging.disable_progress_bar()  # from here on, transformers is called directly
    model, tokenizer = oracle.load_plain("merged")
    trainer = train(model, tokenizer, peft_config=peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    trainer.save_model("second adapter")
    model, tokenizer = FastModel.from_pretrained("second adapter", load_in_16bit=True)
    model.merge_and_unload()
    model, _ = FastModel.from_pretrained("merged", load_in_16bit=True)
    FastModel.get_peft_model(model)
    print("finished")


if __name__ == "__main__":
    main(*sys.argv[1:])
