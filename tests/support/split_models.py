"""Models that transformers and accelerate have spread over devices by a `device_map`, and two GPUs for them."""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import torch
import transformers as tf

from fastmm import FastModel
from fastmm.utils import gpu
from support import two_devices
from support.gpu_mode import gpu_mode
from support.runs import nudge

ARE_REAL = torch.cuda.is_available()
FIRST, SECOND = (
    (torch.device("cuda", 0), torch.device("cuda", 1)) if ARE_REAL else (two_devices.FIRST, two_devices.SECOND)
)


@contextmanager
def two_gpus():
    """The real `FIRST` and `SECOND`, or else their stand-ins. Yields the number of graphs that each has replayed."""
    if not ARE_REAL:
        with gpu_mode(triton=False, two=True) as stand_ins:
            yield stand_ins.replays_on
        return
    replays, capturing = Counter(), gpu.GraphPool.capturing

    @contextmanager
    def counting(pool):
        with capturing(pool) as replay:
            yield lambda: (replays.update([pool.device]), replay())

    # In TF32, the encoder's convolution would round its inputs to 10 bits.
    with patch.object(gpu.GraphPool, "capturing", counting), torch.backends.cudnn.flags(True, allow_tf32=False):
        yield replays


def device_map(folder, first, second, **others):
    """The encoder, the embeddings and the first layer go on `first`, and the rest on `second`.

    `others` moves a part by the end of its name, as in `norm=first` or `layers_1="disk"`. A tied head stays on `first`.
    """
    config = tf.AutoConfig.from_pretrained(folder)
    is_text = config.get_text_config() is config
    with torch.device("meta"):
        model = (tf.AutoModelForCausalLM if is_text else tf.AutoModelForImageTextToText).from_config(config)
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    decoder = "model" if is_text else "model.language_model"
    opened = {"", "model", decoder, f"{decoder}.layers"}
    places = {}
    for name, module in model.named_modules():
        parent, _, own = name.rpartition(".")
        if name in opened:
            tensors = (*module.named_parameters(name, recurse=False), *module.named_buffers(name, recurse=False))
            places |= {tensor: first for tensor, _ in tensors}
        elif parent in opened:
            is_later = own in ("norm", "rotary_emb") or (own.isdigit() and own != "0")
            device = second if is_later or (own == "lm_head" and not is_tied) else first
            places[name] = others.get(f"layers_{own}" if own.isdigit() else own, device)
    return places


def load_split(folder, places, bits=None, **lora):
    """A trained adapter on a split model. Every layer is recomputed, as in `runs.load`."""
    options = {"dtype": torch.float32, "load_in_4bit": bits == 4, "device_map": places}
    model, processor = FastModel.from_pretrained(folder, **options)
    model = FastModel.get_peft_model(model, r=4, lora_alpha=4, **{"use_gradient_checkpointing": True, **lora})
    nudge(model, 1)
    return model, processor
