"""`model.fast_generate`: `fastmm.generate` with the signature of vLLM's `LLM.generate`, as in Unsloth's notebooks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from torch import nn
from transformers import PreTrainedTokenizerBase

from fastmm.api.generation import generate
from fastmm.media import MEDIA
from fastmm.models.adapter.origin import origin_of
from fastmm.models.lora.requests import LoRARequest, using_adapter
from fastmm.training.types import Reply, end_tokens
from fastmm.unsloth_compat.vllm_params import checked_fields, generate_arguments
from fastmm.utils.hf_compat import tokenizer_of


@dataclass(frozen=True)
class RequestOutput:
    """The replies to one prompt."""

    prompt: object
    outputs: list[Reply]


def fast_generate(
    model: nn.Module,
    prompts: object,
    sampling_params: object = None,
    *,
    lora_request: LoRARequest | list[LoRARequest | None] | None = None,
    use_tqdm: bool = True,
) -> list[RequestOutput]:
    """Return a `RequestOutput` for each prompt.

    A prompt is text with its chat template applied, or `{"prompt": ..., "multi_modal_data": ...}`.
    `lora_request` comes from `load_lora`, and None is the base model. It and `sampling_params` may be lists, with an
    entry for each prompt.
    """
    origin = origin_of(model)
    if origin is None:
        raise ValueError("fast_generate needs the model's processor. Use fastmm.generate(model, processor, rows).")
    rows = list(map(_row, prompts if isinstance(prompts, (list, tuple)) else [prompts]))
    all_fields = list(map(checked_fields, _for_each(rows, "sampling_params", sampling_params)))
    requests = _for_each(rows, "lora_request", lora_request)
    tokenizer = tokenizer_of(origin.processor)
    ends = end_tokens(model, tokenizer)

    outputs = []
    for (fields, request), entries in groupby(zip(rows, all_fields, requests, strict=True), lambda entry: entry[1:]):
        batch = [row for row, *_ in entries]
        with using_adapter(model, request):
            groups = generate(model, origin.processor, batch, progress=use_tqdm, **generate_arguments(fields))
        for row, replies in zip(batch, groups, strict=True):
            replies = [replace(reply, text=_text(reply.token_ids, fields, tokenizer, ends)) for reply in replies]
            outputs.append(RequestOutput(row["prompt"], replies))
    return outputs


def _for_each(rows: list[dict[str, Any]], name: str, given: Any) -> list[Any]:
    if not isinstance(given, (list, tuple)):
        return [given] * len(rows)
    if len(given) != len(rows):
        raise ValueError(f"{name} has {len(given)} entries for {len(rows)} prompts. Give one, or one for each prompt.")
    return list(given)


def _row(given: object) -> dict[str, Any]:
    if isinstance(given, str):
        return {"prompt": given}
    if not isinstance(given, Mapping) or "prompt" not in given or given.keys() - {"prompt", "multi_modal_data"}:
        found = f"the keys {list(given)}" if isinstance(given, Mapping) else f"{given!r:.80}"
        raise TypeError(f"fast_generate takes text, or a dict with `prompt` and `multi_modal_data`, not {found}.")
    media = given.get("multi_modal_data") or {}
    if media.keys() - set(MEDIA):
        raise ValueError(f"multi_modal_data has the keys {sorted(media)}. It takes {', '.join(MEDIA)}.")
    return {"prompt": given["prompt"], **media}


def _text(tokens: list[int], fields: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase, ends: list[int]) -> str:
    """Decode a reply as vLLM does: without the stop token or stop string, unless the fields say to include it."""
    if not fields["detokenize"]:
        return ""
    keeps_stop = fields["include_stop_str_in_output"]
    if tokens and tokens[-1] in (*ends, *fields["stop_token_ids"]) and not keeps_stop:
        tokens = tokens[:-1]
    text = tokenizer.decode(tokens, skip_special_tokens=fields["skip_special_tokens"])
    found = [(text.index(stop) + len(stop), stop) for stop in fields["stop"] if stop in text]
    if not found:
        return text
    end, stop = min(found)
    return text[: end if keeps_stop else end - len(stop)]
