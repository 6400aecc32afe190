"""Conversations with tools, on a tiny random model, and the plain model's update on them."""

from collections import deque
from dataclasses import dataclass

import torch
from trl import GRPOTrainer

from support import oracle
from support.data import SIZES, picture
from support.runs import Reward, load, make_trainer, nudge, plain_twin, trainable
from support.tiny_models import EOS

WRITES_CALLS = (
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
)


def zoom(number: int) -> list:
    """Look closer.

    Args:
        number: Where to look.
    """
    return [{"type": "image", "image": picture(100 + number, SIZES[number])}]


def count(number: int) -> str:
    """Count.

    Args:
        number: How far.
    """
    return "one" + " more" * number


def calling(processor, tool_name, rows):
    """Teach a tiny processor to write calls, and to find them: row n of a rollout makes n % 4, whatever it says.

    Return the settings under which its model says a few letters in each turn.
    """
    tokenizer = getattr(processor, "tokenizer", processor)
    processor.chat_template = processor.chat_template.replace(EOS, WRITES_CALLS + EOS)
    tokenizer.chat_template = processor.chat_template
    calls_left = deque()  # of each row that is still going, in the order in which TRL parses them

    def parse(ids, **_):
        if not calls_left:
            calls_left.extend(row % 4 for row in range(rows))
        message = {"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)}
        if left := calls_left.popleft():
            calls_left.append(left - 1)
            function = {"name": tool_name, "arguments": {"number": len(ids) % 2}}
            message["tool_calls"] = [{"type": "function", "function": function}]
        return message

    tokenizer.parse_response = parse
    # Without these, TRL would look for its own.
    tokenizer.response_template = tokenizer.response_schema = processor.response_schema = {"type": "object"}
    allowed = {*tokenizer.encode("abcd", add_special_tokens=False), tokenizer.eos_token_id}
    generation = {"suppress_tokens": sorted(set(range(len(tokenizer))) - allowed)}
    return {"generation_kwargs": generation, "temperature": 3.0, "max_completion_length": 500}


class Listener(Reward):
    def __init__(self):
        super().__init__()
        self.conversations = []

    def __call__(self, completions, **columns):
        self.conversations += completions
        return super().__call__(**columns)


class MaskKeeper(GRPOTrainer):
    """Keeps which tokens TRL takes for the model's own."""

    def _generate_and_score_completions(self, rows):
        batch = super()._generate_and_score_completions(rows)
        self.sampled = (batch["completion_mask"] * batch["tool_mask"]).bool()
        return batch


class TokensRead:
    """Counts the tokens that go through the decoder, apart from those of the first-use checks."""

    def __init__(self, trainer):
        self.sampling = self.scoring = 0
        engine = trainer.fastmm.policy.engine
        self._stage = None
        self._watch(engine, "generate", "sampling")
        self._watch(engine, "score", "scoring")
        self._watch(engine, "score_alone", "scoring")
        for check in ("check", "check_while_prefilling", "can_split", "can_pack"):
            self._watch(engine._selector, check, None)
        engine.prefix_tree._can_split = engine._selector.can_split
        engine.prefix_tree._can_pack = engine._selector.can_pack
        engine.runner.structure.decoder.register_forward_hook(self._count)

    def _watch(self, owner, name, stage):
        own = getattr(owner, name)

        def watched(*args, **kwargs):
            before, self._stage = self._stage, stage
            try:
                return own(*args, **kwargs)
            finally:
                self._stage = before

        setattr(owner, name, watched)

    def _count(self, decoder, args, output):
        if self._stage:
            setattr(self, self._stage, getattr(self, self._stage) + output[0].shape[:2].numel())


@dataclass
class Conversations:
    trainer: GRPOTrainer
    error: float  # relative, between the step's change in the weights and the plain model's
    calls: list  # of each row
    prompt_tokens: list  # of each prompt
    own_tokens: list  # of each row
    read: TokensRead


def converse(folder, rows, meanings, tool=zoom, *, lora=None, environment=None, group=4, **settings):
    """One optimizer step with a KL term, beside the plain model's on one whole conversation at a time."""
    model, processor = load(folder, **lora or {})
    nudge(model, 1)
    reference, _ = plain_twin(model, folder)
    settings = {"beta": 0.1, **calling(processor, tool.__name__, len(rows) * group), **settings}
    listener = Listener()
    extra = {"reward_funcs": listener, **({"environment_factory": environment} if environment else {"tools": [tool]})}
    batch = settings.setdefault("per_device_train_batch_size", 2)
    sizes = {"num_generations": group, "gradient_accumulation_steps": len(rows) * group // batch}
    trainer = make_trainer(model, processor, rows, trainer_class=MaskKeeper, extra=extra, **sizes, **settings)
    nudge(model, 2, size=0.02)
    policy, _ = plain_twin(model, folder)
    before, read = trainable(model), TokensRead(trainer)
    trainer.train()
    change = {name: before[name] - weight for name, weight in trainable(model).items()}

    prompts = [oracle.encode(processor, meaning, tools=[tool]) for meaning in meanings]
    samples, calls = [], []
    for (number, ids, reward), messages, mask in zip(
        listener.seen, listener.conversations, trainer.sampled, strict=True
    ):
        replies = [message for message in messages if message["role"] == "tool"]
        calls.append(len(replies))
        media = oracle.encode(processor, [*meanings[number], *map(_as_user, replies)])
        samples.append((oracle.with_media_of(media, prompts[number], ids), ids, reward, mask[: len(ids)]))
    expected = oracle.gradient(policy, reference, samples, group=group, **oracle.loss_of(trainer.args))
    lengths = [prompt["input_ids"].shape[1] for prompt in prompts], [len(ids) for _, ids, _ in listener.seen]
    return Conversations(trainer, oracle.relative_error(change, expected), calls, *lengths, read)


def _as_user(reply):
    content = reply["content"]
    return {"role": "user", "content": content if isinstance(content, list) else [{"type": "text", "text": content}]}


@torch.no_grad()
def assert_turns_follow_the_policy(engine, turns, completions):
    """Each turn's log-probs are those of the model's own forward on the whole conversation."""
    for turn, completion in zip(turns, completions, strict=True):
        inputs = engine.runner.row_inputs(turn.whole, torch.tensor(completion.tokens))
        logits = engine.runner.structure.model(**inputs).logits[0, len(turn) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(logits)), completion.tokens]
        assert torch.allclose(torch.tensor(completion.logprobs), expected, atol=2e-4)
