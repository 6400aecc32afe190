"""Adds tokens to a tokenizer, and rows for them to a model's embeddings."""

from collections.abc import Sequence

import torch
from peft import PeftModel
from transformers import PreTrainedModel

from fastmm.utils.hf_compat import Processor, tokenizer_of
from fastmm.utils.logging import warn_once


@torch.no_grad()
def add_new_tokens(
    model: PreTrainedModel,
    tokenizer: Processor,
    new_tokens: Sequence[str] = (),
    method: str = "mean",
    interpolation: float = 0.5,
    pad_to_multiple_of: int | None = None,
) -> None:
    """Add `new_tokens` to the tokenizer or processor and to the model, in place. Call it before `get_peft_model`.

    A new row starts as the mean of the old ones. With `method="interpolation"` it is interpolated, with the weight
    `interpolation`, towards the mean of the tokens that the old tokenizer split it into.
    """
    if isinstance(new_tokens, str) or not new_tokens or not all(isinstance(t, str) and t for t in new_tokens):
        raise ValueError(f"new_tokens={new_tokens!r} must be a list of strings that are not empty, such as ['<box>'].")
    if method not in ("mean", "interpolation") or not 0 <= interpolation <= 1:
        raise ValueError(
            f"method={method!r} must be 'mean' or 'interpolation', and interpolation={interpolation} from 0 to 1."
        )
    if pad_to_multiple_of is not None and pad_to_multiple_of < 1:
        raise ValueError(f"pad_to_multiple_of={pad_to_multiple_of} must be at least 1, or None.")
    tokenizer = tokenizer_of(tokenizer)
    vocabulary = tokenizer.get_vocab()
    known = [token for token in new_tokens if token in vocabulary]
    if known:
        warn_once(f"The tokenizer already has {known}, so those stay as they are.")
    fresh = [token for token in dict.fromkeys(new_tokens) if token not in vocabulary]
    if not fresh:
        return
    _check_can_grow(model)

    spellings = tokenizer(fresh, add_special_tokens=False)["input_ids"]  # as the old tokenizer splits them
    old_rows = model.get_input_embeddings().num_embeddings
    old_tokens = min(len(tokenizer), old_rows)
    tokenizer.add_tokens(fresh)
    ids = tokenizer.convert_tokens_to_ids(fresh)
    # Grow even if there are spare rows: PEFT saves the embeddings with an adapter only if their size changed.
    rows = max(old_rows + len(fresh), max(ids) + 1)
    model.resize_token_embeddings(rows, pad_to_multiple_of, mean_resizing=False)

    share = interpolation if method == "interpolation" else 0.0
    for weight in {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}:
        mean = weight[:old_tokens].mean(0, dtype=torch.float32)
        weight[old_rows:] = mean
        for token, pieces in zip(ids, spellings, strict=True):
            target = weight[pieces].mean(0, dtype=torch.float32) if pieces else mean
            weight[token] = mean.lerp(target, share)
    if not getattr(model, "fastmm_full_finetuning", False):
        warn_once(
            "LoRA leaves the new tokens' embeddings as they start. To train them, give get_peft_model "
            f"modules_to_save=['embed_tokens', 'lm_head'], or trainable_token_indices={ids}."
        )


def _check_can_grow(model: PreTrainedModel) -> None:
    if isinstance(model, PeftModel):
        raise ValueError("The model already has an adapter. Call add_new_tokens before get_peft_model.")
    if hasattr(getattr(model.config, "audio_config", None), "vocab_offset"):  # Gemma 3n
        raise ValueError(
            f"{model.config.model_type} reads every id above its text vocabulary as a medium, so it cannot take new "
            "tokens. Use the <unused...> tokens that its tokenizer has."
        )
