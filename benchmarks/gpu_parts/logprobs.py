"""The log-probs of a frozen head, forward and backward, beside each peer that is installed."""

import importlib.util
import os
from collections.abc import Callable

import torch
import turns
from measure import DEVICE, in_own_process, median_seconds
from torch import Tensor

from gpu_parts.context import Context, format_seconds, half_dtypes

REPEATS = 5


def _fastmm(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    from fastmm.kernels.logit_tiles import LogitTransform
    from fastmm.kernels.logprobs import token_logprobs

    return token_logprobs(hidden, weight, None, targets, LogitTransform())[0]


def _trl(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    from trl.trainer import utils

    settings = (1.0, utils._CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, ("log_probs", "entropy"), None, None)
    return utils._ChunkedLogProbFunction.apply(hidden, weight, None, targets, *settings)[0]


def _liger(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss(reduction="sum")(weight, hidden, targets)


def _unsloth(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    from unsloth_zoo.rl_replacements import chunked_hidden_states_selective_log_softmax

    return chunked_hidden_states_selective_log_softmax(hidden[None], weight, targets[None])


PEERS = {"trl": _trl, "liger_kernel": _liger, "unsloth_zoo": _unsloth}


def run(context: Context) -> None:
    tokens, width, vocabulary = (32, 64, 512) if context.small else (2048, 2048, 151_936)
    what = f"log-probs of {tokens} tokens, forward and backward"
    ours = _seconds(_fastmm, tokens, width, vocabulary)
    turns.leave()  # or each peer's process would wait for this one
    os.environ |= {"UNSLOTH_IS_PRESENT": "1", "UNSLOTH_ZOO_DISABLE_GPU_INIT": "1"}
    for peer, logprobs in PEERS.items():
        if importlib.util.find_spec(peer) is None:
            context.add_row(what, peer, "not installed", format_seconds(ours))
            continue
        with context.attempt_peer(what, peer):  # in its own process, since importing a peer can patch the others
            context.add_timing(what, peer, in_own_process(_seconds, logprobs, tokens, width, vocabulary), ours)


def _seconds(logprobs: Callable[[Tensor, Tensor, Tensor], Tensor], tokens: int, width: int, vocabulary: int) -> float:
    dtype = half_dtypes()[-1]
    hidden = torch.randn(tokens, width, device=DEVICE, dtype=dtype, requires_grad=True)
    weight = torch.empty(vocabulary, width, device=DEVICE, dtype=dtype).normal_(std=width**-0.5)
    targets = torch.randint(vocabulary, (tokens,), device=DEVICE)
    with turns.alone():
        return median_seconds(lambda: logprobs(hidden, weight, targets).sum().backward(), REPEATS)
