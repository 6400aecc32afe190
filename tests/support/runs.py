"""Training runs through the public API, and their comparison with the oracle."""

import tempfile
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import torch
import transformers
from trl import GRPOConfig, GRPOTrainer

from fastmm import FastModel
from support import oracle


def load(folder, **lora):
    """With every layer recomputed, which is the harder case, and which by default a tiny model would never need."""
    model, processor = FastModel.from_pretrained(folder, dtype=torch.float32, load_in_4bit=False)
    lora.setdefault("use_gradient_checkpointing", True)
    return FastModel.get_peft_model(model, r=4, lora_alpha=4, **lora), processor


def spy(monkeypatch, owner, name, see):
    """Show `see` the arguments of each call."""
    own = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (see(*args), own(*args))[1])


def config(**settings):
    """One step of plain SGD at rate 1, so that the change in a weight is minus its gradient."""
    defaults = {
        "max_steps": 1,
        "num_generations": 4,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_completion_length": 6,
        "optim": "sgd",
        "learning_rate": 1.0,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "shuffle_dataset": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    if GRPOConfig.loss_type != "dapo":  # TRL 0.20's default, bnpo, depends on the order of the rows
        defaults["loss_type"] = "dr_grpo"
    return GRPOConfig(settings.pop("output_dir", None) or tempfile.mkdtemp(), **defaults | settings)


class Reward:
    """Varies within each group, apart from those of the rows in `constant_for`, and remembers what it saw."""

    __name__ = "reward"

    def __init__(self, constant_for=()):
        self.constant_for = constant_for
        self.seen = []  # (row number, completion ids, reward)
        self.prompts = []

    def __call__(self, prompts, completion_ids, number, **_):
        rewards = [float(sum(ids) % 5 + row % 2 / 2) for row, ids in enumerate(completion_ids)]
        rewards = [1.0 if row in self.constant_for else reward for row, reward in zip(number, rewards, strict=True)]
        self.seen += zip(number, completion_ids, rewards, strict=True)
        self.prompts += prompts
        return rewards


def make_trainer(model, processor, rows, *, trainer_class=GRPOTrainer, extra=None, **settings):
    options = {"reward_funcs": Reward(), "processing_class": processor, **(extra or {})}
    trainer = trainer_class(model=model, args=config(**settings), train_dataset=rows, **options)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def trainable(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters() if weight.requires_grad}


@torch.no_grad()
def nudge(model, seed, size=0.05):
    """Move the trainable weights, as earlier training would have. A fresh adapter's A matrices get no gradient."""
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        if weight.requires_grad:
            weight += size * torch.randn(weight.shape, generator=generator).to(weight.device)


def _named(model, *names):
    return next((module for name, module in model.named_modules() if name.rpartition(".")[2] in names), None)


class Work:
    """Counts what goes through a model's decoder and encoder, with hooks of its own."""

    def __init__(self, model):
        self.lengths = Counter()  # of what starts at position 0 -> rows
        self.packing_checks = []  # the length of each. It is the only pass that puts a prompt after two other tokens
        self.trained_tokens = 0  # of completions, in passes with a graph
        self.tokens = 0  # of every pass
        self.encoder_calls = 0
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        decoder = _named(base, "language_model", "text_model") or getattr(base, "model", None) or base.base_model
        decoder.register_forward_hook(lambda _, __, kwargs, output: self._decoded(kwargs, output[0]), with_kwargs=True)
        if (encoder := _named(base, "visual", "vision_tower", "vision_model")) is not None:
            # Hooks on the encoder itself would also fire when its result comes from memory.
            convolutions = (module for module in encoder.modules() if isinstance(module, torch.nn.modules.conv._ConvNd))
            first = _named(encoder, "patch_embedder") or next(convolutions, encoder)
            first.register_forward_hook(lambda *_: setattr(self, "encoder_calls", self.encoder_calls + 1))

    def _decoded(self, kwargs, hidden):
        """Completions stand end to end, and do not start at position 0."""
        positions = kwargs.get("position_ids")
        self.tokens += hidden.shape[0] * hidden.shape[1]
        if hidden.shape[1] == 1:  # a decoding step, which must not wait for its positions
            self.trained_tokens += torch.is_grad_enabled()
        elif positions is None:
            self.lengths[hidden.shape[1]] += hidden.shape[0]
        elif positions.flatten()[0] == 0:  # so do prompts, and each of them starts there
            starts = (positions.reshape(-1, hidden.shape[1]) == 0).all(0).nonzero()[:, 0].tolist()
            for start, end in pairwise([*starts, hidden.shape[1]]):
                self.lengths[end - start] += hidden.shape[0]
            if starts == [0, 2]:
                self.packing_checks.append(hidden.shape[1] - 2)
        elif torch.is_grad_enabled():
            self.trained_tokens += hidden.shape[0] * hidden.shape[1]


@dataclass
class Step:
    trainer: GRPOTrainer
    error: float  # relative, between the step's change in the weights and the oracle's
    change: dict
    expected: dict
    work: Work
    prompt_lengths: list

    @property
    def samples(self):
        return self.trainer.reward_funcs[0].seen

    def assert_exact(self, path="shared"):
        assert self.error < 1e-4
        assert self.trainer.fastmm.policy.path == path
        if path == "shared":
            self.assert_no_whole_rows()

    def assert_no_whole_rows(self):
        """No prompt went through the decoder with its completion, except in a first-use check of 4 more tokens."""
        run = self.trainer.fastmm
        allowed = {length + extra for length in self.prompt_lengths for extra in (0, 4)}
        allowed |= {
            len(node) for prompt in run.rollout.prompts for node in run.policy.engine.prefix_tree.ancestors(prompt)[1:]
        }
        lengths = self.work.lengths - Counter(2 * self.work.packing_checks)  # each reads its tokens twice
        assert all(length == 2 or length in allowed for length in lengths)  # 2: measuring the head
        checks = sum(
            lengths[length + 4] for length in set(self.prompt_lengths) if length + 4 not in self.prompt_lengths
        )
        assert checks <= len(set(self.prompt_lengths))


def plain_twin(model, folder, **options):
    """The model with the weights that it has now, loaded without fastmm, and its processor."""
    if not hasattr(model, "peft_config"):
        twin, processor = oracle.load_plain(folder, **options)
        twin.load_state_dict(model.state_dict())
        for name, weight in twin.named_parameters():
            weight.requires_grad_(model.get_parameter(name).requires_grad)
        return twin, processor
    with tempfile.TemporaryDirectory() as adapter:
        model.save_pretrained(adapter, selected_adapters=["default"])
        return oracle.load_plain(folder, adapter, **options)


def one_step(folder, rows, meanings, *, model=None, processor=None, lora=None, plain=None, encoding=None, **settings):
    """One optimizer step over all `rows`, beside the oracle's on `meanings` and the same completions."""
    if model is None:
        model, loaded = load(folder, **lora or {})
        processor = processor or loaded
        nudge(model, 1)
    batch = settings.setdefault("per_device_train_batch_size", 2)
    group = settings.setdefault("num_generations", 4)
    settings.setdefault("gradient_accumulation_steps", len(meanings) * group // batch)
    settings.setdefault("beta", 0.1)
    # About one token in six ends a completion, so that lengths differ.
    settings.setdefault("generation_kwargs", {"eos_token_id": list(range(40))})
    trainer = make_trainer(model, processor, rows, **settings)

    reference, _ = plain_twin(trainer.model, folder, **plain or {})
    nudge(trainer.model, 2, size=0.02)  # away from the reference, so that the KL term has a gradient
    policy, plain_processor = plain_twin(trainer.model, folder, **plain or {})
    before, work = trainable(trainer.model), Work(trainer.model)
    trainer.train()
    change = {name: before[name] - weight for name, weight in trainable(trainer.model).items()}

    inputs = [oracle.encode(plain_processor, meaning, **encoding or {}) for meaning in meanings]
    samples = [(inputs[number], completion, reward) for number, completion, reward in trainer.reward_funcs[0].seen]
    assert len(samples) == len(meanings) * group
    expected = oracle.gradient(policy, reference, samples, group=group, **oracle.loss_of(trainer.args))
    lengths = [row["input_ids"].shape[1] for row in inputs]
    return Step(trainer, oracle.relative_error(change, expected), change, expected, work, lengths)
