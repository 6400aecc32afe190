"""Runs of any trainer on scripted completions, in one process, or in two under DDP, FSDP2 or DeepSpeed."""

import os
import signal
import weakref
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

import pytest
import torch
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from datasets import Dataset
from transformers import BitsAndBytesConfig, TrainerCallback

from fastmm import FastModel, generate
from fastmm.engine.engine import Engine
from fastmm.engine.types import Completion
from fastmm.models.structure import ModelStructure
from fastmm.utils import dtensor
from fastmm.utils.patching import PatchError
from support import oracle, runs, trainers
from support.conversations import Listener, calling
from support.data import image_rows, picture, text_rows
from support.gpu_mode import gpu_mode

DEEPSPEED = (
    ("deepspeed", "0.20.4"),
    ("hjson", "3.1.0"),
    ("py-cpuinfo", "9.0.0"),
    ("msgpack", "1.2.4"),
    ("einops", "0.8.2"),
)
PATHS = {"ddp": "shared", "gathered": "shared", "sharded": "fallback", "zero1": "shared", "zero2": "shared"}


@contextmanager
def sharding_on_a_cpu():
    """accelerate sets FSDP up only where there is an accelerator. Its FSDP2, and torch's, need none."""
    own = AcceleratorState.__init__

    def init(state, *args, fsdp_plugin=None, **kwargs):
        own(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None and state.distributed_type == DistributedType.MULTI_CPU:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            if state._mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state._mixed_precision)

    own_setup = FullyShardedDataParallelPlugin.__post_init__

    def setup(plugin):
        plugin.sync_module_states = None if plugin.fsdp_version == 2 else False
        own_setup(plugin)

    with (
        patch.object(AcceleratorState, "__init__", init),
        patch.object(FullyShardedDataParallelPlugin, "__post_init__", setup),
    ):
        yield


@contextmanager
def under(technique, **fsdp_config):
    """Yield a config's settings for one of `PATHS`, or for None, which is one process."""
    settings = {"use_cpu": not torch.cuda.is_available()}
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ))
        stack.callback(AcceleratorState._reset_state, reset_partial_state=True)
        if technique in ("gathered", "sharded"):
            stack.enter_context(sharding_on_a_cpu())
            os.environ["FSDP_VERSION"] = "2"
            if technique == "sharded":
                os.environ["FASTMM_FSDP_GATHER"] = "0"
            settings |= {"fsdp": True, "fsdp_config": {"version": 2, **fsdp_config}}
        elif technique is not None and technique.startswith("zero"):
            config = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
            config |= {"gradient_clipping": "auto", "zero_allow_untested_optimizer": True}
            config["zero_optimization"] = {"stage": int(technique[-1]), "reduce_bucket_size": 2000}
            settings = {"deepspeed": config}
        yield settings


@dataclass
class Case:
    """With two processes, the first takes rows 0, 2, ... in GRPO, and rows 0, 1, 4, 5 in the other methods."""

    method: str = "grpo"
    pictures: tuple = (2, 0, 1, 0, 3, 0)
    is_full: bool = False  # or else LoRA, in the encoder too
    flat_rows: tuple = ()  # whose groups have no spread
    family: str = "qwen2_5_vl"
    stores_floats: bool = False  # for 4-bit weights, which FSDP then shards
    has_usual_path: bool = True  # False if the model or the loss needs its own forward
    keeps_trainer: bool = False  # to resume with
    lora: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    loading: dict = field(default_factory=dict)
    fsdp_config: dict = field(default_factory=dict)


def whole_weights(model):
    own = model.named_parameters()
    return {name: dtensor.whole(weight).cpu().clone() for name, weight in own if weight.requires_grad}


def build(case, folder, processes, callbacks=(), **settings):
    loading = {"dtype": torch.float32, "load_in_4bit": False, "use_gradient_checkpointing": True, **case.loading}
    if case.stores_floats:
        options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_quant_storage": torch.float32}
        loading["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, **options)
    model, processor = FastModel.from_pretrained(folder, full_finetuning=case.is_full, **loading)
    if not case.is_full:
        lora = {"r": 4, "lora_alpha": 4, "finetune_vision_layers": True, "use_gradient_checkpointing": True}
        model = FastModel.get_peft_model(model, **lora | case.lora)
        runs.nudge(model, 0)
    rows = image_rows(*case.pictures)[0]
    settings = {
        "max_steps": 2,
        "learning_rate": 0.02 if case.is_full else 0.1,
        "bf16": False,
        **case.settings,
        **settings,
    }
    settings["gradient_accumulation_steps"] = (12 if case.method == "rloo" else 4) // processes
    extra = {"callbacks": list(callbacks)}
    if case.method == "grpo" and "eval_strategy" in settings:
        extra["eval_dataset"] = rows[:2]
    if case.method == "grpo":
        extra["reward_funcs"] = runs.Reward(case.flat_rows)
        trainer = runs.make_trainer(model, processor, rows, extra=extra, **settings)
    else:
        rows = trainers.answered(case.method, rows if any(case.pictures) else text_rows(len(rows))[0])
        trainer = trainers.make_trainer(case.method, model, processor, rows, folder=folder, extra=extra, **settings)
    runs.nudge(model, 1, size=0.01)  # away from the reference
    return trainer


@contextmanager
def scripted_completions():
    """The engine samples, for more tokens in the first process, and each row then gets a completion that is fixed."""
    own = Engine.generate

    def scripted(engine, turns, sampling, *args):
        rank = int(os.environ.get("RANK", "0"))
        own(engine, turns, type(sampling)(**{**vars(sampling), "max_new_tokens": 3 - rank}), *args)
        rows = enumerate(turns, rank * len(turns))
        return [Completion([len(turn) % 200, 3 + at, 9][: 1 + at % 3], None) for at, turn in rows]

    with patch.object(Engine, "generate", scripted):
        yield


class ShardsSeen(TrainerCallback):
    """Notes whether the first layer of the decoder is sharded in the middle of a step."""

    def __init__(self):
        self.seen = set()

    def on_substep_end(self, *_, model, **__):
        self.seen.add(dtensor.is_shard(next(ModelStructure(model).decoder.layers[0].parameters())))


def update(case, folder, technique=None):
    """The change in the weights."""
    with under(technique, **case.fsdp_config) as settings, scripted_completions():
        shards = ShardsSeen()
        trainer = build(case, folder, int(os.environ.get("WORLD_SIZE", "1")), [shards], **settings)
        before = whole_weights(trainer.model)
        loaded = [weakref.ref(weight) for weight in trainer.model.parameters() if weight.requires_grad]
        trainer.train()
        if "fsdp" in settings and hasattr(trainer, "fastmm"):
            assert shards.seen == {technique == "sharded" and "auto_wrap_policy" not in case.fsdp_config}
            assert not any(weight() is not None for weight in loaded)  # or they would fill the card
        if case.has_usual_path:
            assert trainer.fastmm.policy.path == PATHS.get(technique, "shared")
        assert trainer.is_deepspeed_enabled == ("deepspeed" in settings)
        is_sharded = [dtensor.is_shard(weight) for weight in trainer.model.parameters() if weight.requires_grad]
        assert set(is_sharded) == {"fsdp" in settings}
        return {name: weight - before[name] for name, weight in whole_weights(trainer.model).items()}


def updates(cases, folders, techniques):
    runs_ = ((name, case, technique) for name, case in cases.items() for technique in techniques)
    return {(name, technique): update(case, folders[case.family], technique) for name, case, technique in runs_}


class StopButton(TrainerCallback):
    """Sends Ctrl-C to the second process alone, within the third step's first pass through the decoder."""

    def on_step_begin(self, args, state, *_, model, **__):
        def press(*_):
            hook.remove()
            signal.raise_signal(signal.SIGINT)

        if state.global_step == 2 and args.process_index == 1:
            hook = ModelStructure(model).decoder.register_forward_pre_hook(press)


def stop_resume_and_export(case, folder, output, technique):
    """Return the weights after an unbroken run, and a reply. The stopped run must end with the same weights."""
    with under(technique, **case.fsdp_config) as settings:
        settings |= {"max_steps": 4, "optim": "adamw_torch", "learning_rate": 0.01, "weight_decay": 0.1}
        settings |= case.settings
        whole = build(case, folder, 2, output_dir=f"{output}/whole", **settings)
        whole.train()
        expected = whole_weights(whole.model)

        stopped = build(case, folder, 2, [StopButton()], output_dir=f"{output}/stopped", **settings)
        with pytest.raises(KeyboardInterrupt):
            stopped.train()
        if technique == "gathered" and not (case.fsdp_config or case.keeps_trainer):
            other = {**settings, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}
            AcceleratorState._reset_state()
            with pytest.raises(ValueError, match=r"a run with FSDP with state_dict_type='FULL.*Resume with"):
                build(case, folder, 2, output_dir=f"{output}/stopped", **other).train(resume_from_checkpoint=True)
            AcceleratorState._reset_state()
        stopped.remove_callback(StopButton)
        resumed = stopped if case.keeps_trainer else build(case, folder, 2, output_dir=f"{output}/stopped", **settings)
        for starting_value in _reference_of(resumed):
            dtensor.local(starting_value).zero_()  # so that the checkpoint's is needed
        resumed.train(resume_from_checkpoint=True)
        torch.testing.assert_close(whole_weights(resumed.model), expected, rtol=0, atol=0)

        resumed.save_model(f"{output}/saved")
        if "fsdp" in settings or resumed.args.should_save:
            resumed.model.save_pretrained_merged(f"{output}/merged")
            if not case.is_full:
                resumed.model.save_lora(f"{output}/adapter")
        rows = image_rows(*case.pictures)[0][: 1 + resumed.args.process_index]
        replies = generate(resumed.model, resumed.processing_class, rows, max_new_tokens=3)
        return expected, replies[0][0].token_ids


def _reference_of(trainer):
    if getattr(trainer, "ref_model", None) is not None:
        return [weight for name, weight in trainer.ref_model.named_parameters() if "norm" in name]
    return (trainer.fastmm.policy._reference_by_name or trainer.fastmm.policy.reference_weights).values()


def evaluate_and_train_twice(folder, output, technique):
    with under(technique) as settings:
        settings |= {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 4, "beta": 0.1}
        settings |= {"save_strategy": "steps", "save_steps": 1, "load_best_model_at_end": True}
        trainer = build(Case(), folder, 2, output_dir=str(output), **settings)
        before = trainer.evaluate()["eval_reward"]
        trainer.train()
        best = trainer.state.best_model_checkpoint
        stored = oracle.load_plain(folder, best)[0]
        for name, weight in whole_weights(trainer.model).items():
            assert torch.equal(weight, stored.get_parameter(name))
        trainer.train()
        assert trainer.fastmm.policy.path == PATHS[technique]
        return {"before": before, "best": best, "after": trainer.evaluate()["eval_reward"]}


def on_stand_in_gpus(folder):
    """Two runs on real samples: with room on both cards, and then with none on the second."""

    def run(free):
        captures = []

        class Count(TrainerCallback):
            def on_step_end(self, *_, **__):
                captures.append(device.captures)

        with under("gathered") as settings, gpu_mode(triton=False, free=free) as device:
            settings |= {"max_steps": 3, "beta": 0.1, "learning_rate": 1.0}
            trainer = build(Case(pictures=(1, 1)), folder, 2, [Count()], **settings)
            trainer.train()
        return {"path": trainer.fastmm.policy.path, "captures": captures}

    return run(14 << 30), run(14 << 30 if os.environ["RANK"] == "0" else 3 << 30)


def under_zero_3(text_folder, folder, output):
    with under("zero3") as settings:
        with pytest.raises(PatchError, match=r"ZeRO-3.*cannot take rows with image.*FSDP2"):
            runs.make_trainer(folder, None, image_rows(1)[0], **settings)
        settings |= {"output_dir": str(output), "save_strategy": "steps", "save_steps": 1, "optim": "adamw_torch"}
        for steps in (1, 2):
            rows = Dataset.from_list(text_rows(4)[0])
            trainer = runs.make_trainer(text_folder, None, rows, max_steps=steps, **settings)
            assert trainer.train(resume_from_checkpoint=steps == 2).global_step == steps
            assert len(trainer.reward_funcs[0].seen) == 4 and not hasattr(trainer, "fastmm")


def train_to_be_killed(folder, output, kill=None, resume=None):
    with under("gathered") as settings:
        settings |= {"max_steps": 4, "optim": "adamw_torch", "save_strategy": "steps", "save_steps": 1}
        trainer = build(Case(), folder, 2, [kill] if kill else [], output_dir=str(output), **settings)
        trainer.train(resume_from_checkpoint=resume)
        return whole_weights(trainer.model)


def call_tools_in_one_process(folder, technique):
    """Return how often this process has called the tool. The second never does, and so samples fewer turns."""
    calls = []

    def zoom(number: int) -> list:
        """Look closer.

        Args:
            number: Where to look.
        """
        calls.append(number)
        return [{"type": "image", "image": picture(number)}]

    with under(technique) as settings:
        model, processor = runs.load(folder)
        settings |= calling(processor, "zoom", 4 if os.environ["RANK"] == "0" else 1)
        extra = {"tools": [zoom], "reward_funcs": Listener()}
        trainer = runs.make_trainer(model, processor, image_rows(0, 0)[0], extra=extra, **settings)
        trainer.train()
        assert trainer.fastmm.policy.path == PATHS[technique]
    return len(calls)


def tokens_read(folder, technique):
    """By this process's decoder in a second step, when the first-use checks are done."""
    counts = []

    class Count(TrainerCallback):
        def on_step_end(self, *_, **__):
            counts.append(work.tokens)

    with under(technique) as settings:
        case = Case(pictures=(2, 1, 2, 1), settings={"generation_kwargs": {"min_new_tokens": 6}})
        trainer = build(case, folder, 2, [Count()], **settings)
        work = runs.Work(trainer.model)
        trainer.train()
    return counts[1] - counts[0]
