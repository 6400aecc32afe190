"""The plain transformers model, one row at a time, with full logits. Nothing here imports fastmm."""

import peft
import torch
import transformers as tf

DTYPE = "dtype" if isinstance(getattr(tf.PretrainedConfig, "torch_dtype", None), property) else "torch_dtype"


def thinker_class(config):
    """The model class for the config of an Omni model's thinker, which not every transformers has an auto class for."""
    return getattr(tf, type(config).__name__.replace("Config", "ForConditionalGeneration"))


def load_plain(folder, adapter=None, **options):
    processor = tf.AutoProcessor.from_pretrained(folder)
    auto = tf.AutoModelForImageTextToText if hasattr(processor, "tokenizer") else tf.AutoModelForCausalLM
    thinker = getattr(tf.AutoConfig.from_pretrained(folder), "thinker_config", None)
    if thinker is not None:
        auto, options = thinker_class(thinker), {"config": thinker, **options}
    model = auto.from_pretrained(folder, **{DTYPE: torch.float32}, **options)
    return model if adapter is None else peft.PeftModel.from_pretrained(model, adapter, is_trainable=True), processor


def encode(processor, prompt, **options):
    """`prompt` is a conversation, or else a function of the processor."""
    if callable(prompt):
        return dict(prompt(processor))
    return dict(
        processor.apply_chat_template(
            prompt, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt", **options
        )
    )


def with_media_of(conversation, prompt, completion):
    """A prompt's inputs, with the media of a whole `conversation`, and token types that cover its `completion` too."""
    inputs = {**conversation, "input_ids": prompt["input_ids"]}
    ids = torch.cat([prompt["input_ids"], torch.tensor([completion])], 1)
    for name in {"token_type_ids", "mm_token_type_ids"} & inputs.keys():
        inputs[name] = torch.isin(ids, conversation["input_ids"][conversation[name] != 0]).to(conversation[name].dtype)
    return inputs


def row_logprobs(model, inputs, completion, temperature=1.0):
    return row_distributions(model, inputs, completion, temperature)[range(len(completion)), completion]


def row_distributions(model, inputs, completion, temperature=1.0):
    return (row_logits(model, inputs, completion) / temperature).log_softmax(-1)


def row_logits(model, inputs, completion):
    tail = torch.tensor([completion])
    inputs = {name: value for name, value in inputs.items() if name != "labels"}
    inputs["input_ids"] = torch.cat([inputs["input_ids"], tail], 1)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    for name in {"token_type_ids", "mm_token_type_ids"} & inputs.keys():
        missing = inputs["input_ids"].shape[1] - inputs[name].shape[1]
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, missing), value=model.config.model_type == "paligemma")
    if (mask := inputs.get("cross_attention_mask")) is not None:
        inputs["cross_attention_mask"] = torch.cat([mask, *[mask[:, -1:]] * len(completion)], 1)
    # Older releases of transformers run Gemma 3n as it was trained, with shared keys and values, only with a cache.
    return model(**inputs, use_cache=model.config.model_type == "gemma3n").logits[0, -len(completion) - 1 : -1]


def loss_of(args):
    """The arguments of `gradient` for a `GRPOConfig`."""
    row_length = args.max_completion_length if args.loss_type == "dr_grpo" else None
    weighted_kl = getattr(args, "use_bias_correction_kl", False)
    return {"row_length": row_length, "beta": args.beta, "temperature": args.temperature, "weighted_kl": weighted_kl}


def gradient(policy, reference, samples, *, group, beta, temperature=1.0, row_length=None, weighted_kl=True):
    """The gradient of the DAPO loss, or with `row_length` of Dr. GRPO's.

    `samples` are on-policy: (inputs, completion, reward), group by group. A fourth entry marks the tokens that count.
    """
    samples = [(*sample, torch.ones(len(sample[1])))[:4] for sample in samples]
    rewards = torch.tensor([reward for _, _, reward, _ in samples]).view(-1, group)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
    tokens = sum(row_length or mask.sum() for *_, mask in samples)
    for (inputs, completion, _, mask), advantage in zip(samples, advantages, strict=True):
        logprobs = row_logprobs(policy, inputs, completion, temperature)
        ratio = (logprobs - logprobs.detach()).exp()
        cost = -advantage * ratio
        if beta:
            with torch.no_grad():
                anchor = row_logprobs(reference, inputs, completion, temperature)
            cost = cost + beta * ((anchor - logprobs).exp() - (anchor - logprobs) - 1) * (ratio if weighted_kl else 1)
        ((cost * mask).sum() / tokens).backward()
    return {name: weight.grad for name, weight in policy.named_parameters() if weight.grad is not None}


def relative_error(found, expected):
    """Between two dicts of tensors. A name that `expected` lacks should be 0."""
    assert expected.keys() <= found.keys()
    difference = sum((found[name].double() - expected.get(name, 0)).square().sum() for name in found)
    return float((difference / sum(value.double().square().sum() for value in expected.values())).sqrt())
