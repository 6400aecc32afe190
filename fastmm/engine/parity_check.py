"""The first-use check: does the shared path compute what the model's own forward does, here, in this dtype?"""

import torch
from torch import Tensor

from fastmm.engine.attention_backend import AttentionDispatcher, NotShareable
from fastmm.engine.finite import bad_logits_error
from fastmm.engine.generation.kv_cache import KVCache
from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.prefill import prefill, read_whole
from fastmm.engine.scoring.lm_head import precision
from fastmm.engine.scoring.packed_forward import continue_prefixes
from fastmm.prompts.prompt import Prompt

TOKENS = 4
LONG = 8192  # beyond this, a mask that the model built for itself could be too large
# The relative difference in hidden states that rounding alone stays under.
NOISE = {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.08}
INT8_NOISE = 0.2  # its activations are quantised too, and which of them count as outliers depends on the batch


def obstacle(runner: ModelRunner, dispatcher: AttentionDispatcher, prompt: Prompt) -> str | None:
    """Why this model cannot take the shared path with a prompt like this one, or None if it can."""
    placeholders = prompt.ids.new_tensor(runner.structure.never_sampled)
    text = prompt.ids[~torch.isin(prompt.ids, placeholders)]
    tokens = text.repeat(TOKENS)[-TOKENS:].to(runner.device)
    with runner.encoder_cache.as_if_frozen(prompt) as prompt:
        # An error in the model's own forward is not the shared path's, and is raised as it is.
        whole = runner.read(prompt, tokens).hidden if len(prompt) <= LONG else None
        try:
            dispatcher.require_shareable()
            whole = read_whole(runner, dispatcher, prompt, tokens) if whole is None else whole
            results = _shared(runner, dispatcher, prompt, tokens)
        except NotShareable as reason:
            return str(reason)
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            return f"it fails on the shared path ({type(error).__name__}: {error})"

    expected = whole[0, -TOKENS - 1 :].float()
    if not expected.isfinite().all():
        raise bad_logits_error(runner, prompt, tokens)
    allowed = INT8_NOISE if getattr(runner.structure.base, "is_loaded_in_8bit", False) else NOISE[precision(runner)]
    for task, found in results.items():
        difference = float((found.float() - expected).norm() / expected.norm())
        if not difference <= allowed:
            return f"shared {task} differs from the model's own forward by {difference:.2g} (limit {allowed:g})"
    return None


def _shared(runner: ModelRunner, dispatcher: AttentionDispatcher, prompt: Prompt, tokens: Tensor) -> dict[str, Tensor]:
    prefix = prefill(runner, dispatcher, prompt)
    # After another row, which it must not see.
    scored = continue_prefixes(runner, dispatcher, [(prefix, tokens[1:]), (prefix, tokens)]).hidden[0, -TOKENS:]
    decoding, decoded = KVCache(runner, [(prefix, 1)]), list[Tensor]()
    decoding.make_room(TOKENS)
    with (
        dispatcher.dispatching(decoding),
        runner.structure.head.register_forward_pre_hook(lambda _, x: decoded.append(x[0][0])),
    ):
        for token in tokens:
            decoding.step(token[None])
    return {"scoring": torch.cat([prefix.hidden, scored]), "sampling": torch.cat([prefix.hidden, *decoded])}
