"""Reward models: sequence classifiers with one label, called as reward functions."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import nn

from fastmm.data.messages import media_parts, text_only
from fastmm.models.devices import device_of
from fastmm.models.loading.hardware import default_device_map
from fastmm.rewards.calling import RewardFunction
from fastmm.utils.hf_compat import Processor, tokenizer_of
from fastmm.utils.logging import warn_once

RewardSource = RewardFunction | nn.Module | str  # what TRL's `reward_funcs` holds
BATCH = 16  # conversations in one forward pass


def as_function(
    reward: RewardSource, tokenizer: Processor | None = None, template_options: Mapping[str, object] | None = None
) -> RewardFunction:
    """Return a reward function for a function, a reward model, or a reward model's hub name or folder.

    `tokenizer` and `template_options`, the policy's `chat_template_kwargs`, are for a reward model.
    """
    if isinstance(reward, str):
        require_reward_model(reward)
        reward = transformers.AutoModelForSequenceClassification.from_pretrained(reward).to(default_device_map()[""])
    if isinstance(reward, nn.Module) and hasattr(reward, "config"):
        return RewardModel(reward, tokenizer, template_options)
    if not callable(reward) or isinstance(reward, nn.Module):
        raise TypeError(
            f"reward_funcs holds {reward!r:.60}. Give functions, such as rewards.exact_match(), or sequence "
            "classifiers of transformers, or their names."
        )
    if getattr(reward, "__module__", None) == "fastmm.rewards" and "." not in reward.__qualname__:
        raise TypeError(f"{reward.__name__} makes a reward function. Call it, as in {reward.__name__}().")
    return reward


def require_reward_model(name: str) -> None:
    """Raise a `ValueError` unless the config of a hub name or a folder is that of a classifier with one label."""
    remedy = "Name the folder or the hub name of a sequence classifier with one label, with any adapter merged."
    try:
        config, _ = transformers.PretrainedConfig.get_config_dict(name)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"The config of the reward model {name} cannot be read ({cause}). {remedy}") from None
    if not config:
        raise ValueError(f"The reward model {name} has no config.json. {remedy}")
    architecture = (config.get("architectures") or ["model of no stated architecture"])[0]
    if not architecture.endswith("ForSequenceClassification"):
        raise ValueError(f"{name} is a {architecture}, so as a reward model it would score at random. {remedy}")
    labels = len(config["id2label"]) if config.get("id2label") else config.get("num_labels", 2)
    if labels != 1:
        raise ValueError(f"{name} has {labels} labels, and a reward model gives one score. {remedy}")


class RewardModel:
    """A reward function that gives a classifier's first logit for the text of each prompt and its completion."""

    def __init__(
        self, model: Any, tokenizer: Processor | None = None, template_options: Mapping[str, object] | None = None
    ) -> None:
        source = model.config.name_or_path
        self.__name__ = source.rstrip("/").rpartition("/")[2] or type(model).__name__
        if tokenizer is None and not source:
            raise ValueError(f"The reward model {self.__name__} names no tokenizer. Give reward_processing_classes.")
        self.tokenizer = tokenizer_of(tokenizer or transformers.AutoTokenizer.from_pretrained(source))
        if self.tokenizer.pad_token_id is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        text_config = model.config.get_text_config()
        text_config.pad_token_id = self.tokenizer.pad_token_id  # by which the model finds each row's last token
        text_config.use_cache = False
        self.model = model.eval()
        self.template_options = template_options or {}

    @torch.inference_mode()
    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **_: object) -> list[float]:
        texts = list(map(self._text, prompts, completions))
        device = device_of(self.model)
        scores = []
        for start in range(0, len(texts), BATCH):
            batch = texts[start : start + BATCH]
            inputs = self.tokenizer(
                batch, return_tensors="pt", padding=True, padding_side="right", add_special_tokens=False
            )
            scores += self.model(**inputs.to(device)).logits[:, 0].tolist()
        return scores

    def _text(self, prompt: Any, completion: Any) -> str:
        if media_parts(prompt):
            warn_once(f"The reward model {self.__name__} is given each row's text, and none of its media.")
        if isinstance(prompt, str):
            return prompt + completion
        if not self.tokenizer.chat_template:
            raise ValueError(
                f"The rows are conversations, and the tokenizer of the reward model {self.__name__} has no chat "
                "template. Give reward_processing_classes a tokenizer that has one."
            )
        # A text model's template fails on a list of parts, or prints it with its file names.
        conversation = text_only([*prompt, *completion])
        return self.tokenizer.apply_chat_template(conversation, tokenize=False, **self.template_options)
