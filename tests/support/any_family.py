"""A tiny random checkpoint of any multimodal family, made from transformers' own mappings. Nothing here imports fastmm.

The family's default config is narrowed and made shallow. Its sizes of images and patches stay, so that they suit the
default processor. The tokenizer has one token for each byte, and each special token that the processor's source names.
"""

import inspect
import re
from contextlib import suppress
from functools import reduce
from operator import getitem

import torch
import transformers as tf
from transformers.models.auto import modeling_auto, processing_auto

from support import more_models, oracle, tiny_models
from support.tiny_models import _ids, _randomize, _square, _template, _tokenizer

# These need a package that is not installed, take no chat, or have defaults that plain transformers cannot run.
NOT_BUILT = {
    *("fun_asr_nano", "granite_speech", "granite_speech_plus", "nemotron_h_omni", "voxtral", "voxtral_realtime"),
    *("evolla", "got_ocr2", "kyutai_speech_to_text", "shieldgemma2"),
    *("apertus1p5", "cosmos3_edge", "fuyu", "nemo_speechlm"),
}
KINDS = ("image", "video", "audio")
VOCABULARY = object()  # in a setting, the tokenizer's
MOST_WEIGHTS = 45_000_000
AUTO_CLASSES = {
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
}
PROCESSORS = {
    **processing_auto.PROCESSOR_MAPPING_NAMES,
    "fast_vlm": "LlavaProcessor",
    "glm_ocr": "Glm46VProcessor",
    "glmga": "Glm46VProcessor",
    "cosmos3_omni": "Qwen3VLProcessor",
}
_WIDTH = re.compile(
    r"(hidden|embed|embedding|model|output|out|projection|proj|text)_(size|dims?|channels)$"
    r"|d_model|out_channel$|conv_channels$"
)
_SHARED = {"patch_size", "spatial_merge_size", "vision_feature_select_strategy", "downsample_rate"}
_DEPTH = re.compile(r"(^|_)(num_hidden_layers|num_layers|n_layers|encoder_layers|decoder_layers|depth|num_blocks)$")
# What a family's defaults leave unsaid, or say differently in the config and in the processor.
_GLM = {"config": {"text_config.rope_parameters.partial_rotary_factor": 0.5}}
_MINICPM = {"config": {"vision_config.patch_size": 14, "insert_layer_id": 0}}
_CLIP = {"num_additional_image_tokens": 1}
_MOLMO = {"tokens": ["<im_patch>"], "config": {"image_patch_id": "<im_patch>", "adapter_config.head_dim": 128}}
_MUSE = {"config": {"out_hidden_size": 512}, "video_processor": {"return_metadata": True}}
_SINGLE_FRAMES = {f"{kind}_processor": {"temporal_patch_size": 1} for kind in ("image", "video")}
_VQ = {"vq_config.base_channels": 32, "vq_config.channel_multiplier": [1] * 5, "vq_config.num_embeddings": 16}
SETTINGS = {
    "aria": {
        "config": {"vision_config.image_size": 490, "vision_config.patch_size": 14},
        "image_processor": {"max_image_size": 490},
    },
    "deepseek_vl": {"processor": {"num_image_tokens": 196}},
    "deepseek_vl_hybrid": {"processor": {"num_image_tokens": 196}},
    "gemma4_unified": {
        "default": {"vision_config": {}, "audio_config": {}},
        "config": {"audio_config.audio_embed_dim": 640},
    },
    "ovis2": {"tokens": ["<IMG_ATOM>"], "config": {"image_token_id": "<IMG_ATOM>"}},
    "pp_chart2table": {
        "tokens": ["<pad>"],
        "config": {"image_token_index": "<pad>"},
        "markers": {"image": "<pad>" * 256},
    },
    "perception_lm": {
        "config": {
            "vision_config.architecture": "vit_pe_core_large_patch14_336",
            "vision_config.model_args": {
                "embed_dim": 128,
                "depth": 1,
                "img_size": [56, 56],
                "num_heads": 2,
                "global_pool": "",
            },
        },
        "image_processor": {"tile_size": 56, "max_num_tiles": 4},
        "video_processor": {"size": _square(56)},
        "processor": {"patch_size": 14, "pooling_ratio": 1},
    },
    "unlimited_ocr": {"config": {"vision_config.sam_config.downsample_channels": [128, 128]}},
    "aya_vision": {
        "config": {"vision_config.image_size": 364},
        "processor": {"patch_size": 28, "downsample_factor": 1},
    },
    "chameleon": {
        "tokens": [f"IMGIMG{letter}Z" for letter in "ABCDEFGH"],
        "config": {**_VQ, "vq_config.num_embeddings": 8, "vq_config.resolution": 64, "vocabulary_map": VOCABULARY},
        "image_processor": {"size": {"shortest_edge": 64}, "crop_size": _square(64)},
        "processor": {"image_seq_length": 16},
    },
    "cohere_compass": {
        "config": {"text_config.rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}}
    },
    "deepseek_ocr2": {
        "config": {
            "text_config.mlp_layer_types": ["dense", "dense"],
            "vision_config.sam_config.downsample_channels": [128, 128],
        }
    },
    "ernie4_5_vl_moe": {
        "video_processor": {"draw_on_frames": False},
        "config": {"text_config.moe_intermediate_size": [64, 32], "text_config.moe_k": 2},
    },
    "fast_vlm": {
        "classes": {"image_processor": "CLIPImageProcessor"},
        "config": {"vision_config.architecture": "fastvit_t8", "vision_config.hidden_size": 768},
        "image_processor": {"crop_size": _square(64), "size": {"shortest_edge": 64}},
        "processor": {"patch_size": 32},
    },
    "dots3_note": {
        "config": {
            **{f"{part}_config.adapter_out_dim": 128 for part in ("vision", "audio")},
            "vision_config.adapter_in_dim": 128,
            "audio_config.adapter_input_size": 128,
            "audio_config.conv_output_size": 2048,
        },
        **_SINGLE_FRAMES,
    },
    "emu3": {
        "tokens": ["<|extra_200|>", *(f"<|visual token {code:06}|>" for code in range(8))],
        "config": {
            "vocabulary_map": VOCABULARY,
            "text_config.attention_dropout": 0.0,
            "vq_config.codebook_size": 8,
            "vq_config.base_channels": 32,
            "vq_config.channel_multiplier": [1] * 4,
            "vq_config.hidden_size": 32,
        },
        "named": {"image_token": "<image>"},
        "image_processor": {"min_pixels": 32 * 32, "max_pixels": 64 * 64},
    },
    "qwen4_exp": {
        "config": {
            f"text_config.indexer_{name}": value
            for name, value in {"n_heads": 1, "kv_heads": 1, "head_dim": 256, "budget": 16, "compress_ratio": 4}.items()
        }
    },
    "vibevoice_asr": {
        "config": {
            f"{part}_tokenizer_encoder_config.{name}": value
            for part in ("acoustic", "semantic")
            for name, value in {"num_filters": 2, "depths": [1] * 7, "vae_std": 0.0}.items()
        }
    },
    **dict.fromkeys(["glm46v", "glm4v", "glm_ocr", "glmga"], _GLM),
    "granite4_vision": {
        "config": {
            "downsample_rate": "1/1",
            "vision_config.image_size": 336,
            "vision_config.patch_size": 84,
            "deepstack_layer_map": [[-1, 0]],
            "spatial_target_layers": [],
        },
        "processor": _CLIP,
    },
    "hunyuan_vl": {
        "markers": {"image": "<image_start_token><image_token><image_end_token>"},
        "config": {"text_config.head_dim": 128, "text_config.rope_parameters.mrope_section": [16, 16, 16, 16]},
    },
    "janus": {"config": _VQ},
    "llama4": {
        "config": {
            "vision_config.intermediate_size": 512,
            "vision_config.projector_input_dim": 128,
            "image_token_index": "<|patch|>",
        }
    },
    "llava_next_video": {"processor": _CLIP, "config": {"text_config.max_position_embeddings": 4096}},
    "llava_onevision": {"processor": {"num_image_tokens": 729}},
    **dict.fromkeys(["minicpm_ocr", "minicpmv4_6", "minicpmv4_7"], _MINICPM),
    "minimax_m3_vl": {"tokens": ["]<]image[>[", "]<]video[>[", "]<]start of image[>[", "]<]end of image[>["]},
    "molmo2": _MOLMO,
    "muse_glimmer": _MUSE,
    "muse_spark": {**_MUSE, "config": {**_MUSE["config"], "audio_config.patch_sizes": [48, 40]}},
    "llava_onevision1_5": _SINGLE_FRAMES,
    "musicflamingo": {"classes": {"feature_extractor": "WhisperFeatureExtractor"}},
    "phi4_multimodal": {"config": {"audio_config.ext_pw_out_channel": 128}},
    "qianfan_ocr": {"markers": {"image": "<image>"}},
    "step3p7": {"config": {"text_config.sliding_window": 64}, "image_processor": {"patch_size": 504}},
    "vipllava": {"processor": {**_CLIP, "vision_feature_select_strategy": "default"}},
}


def families():
    """Map each family that writes text and has a processor to the name of its auto class."""
    found = {}
    for auto_class, table in AUTO_CLASSES.items():
        for family in getattr(modeling_auto, table, ()):
            if family in PROCESSORS:
                found.setdefault(family, auto_class)
    return dict(sorted(found.items()))


def build(family, folder):
    """Save the family's checkpoint in `folder`. One that other tests use is built as it is for them."""
    tiny_models.FAMILIES.update(more_models.FAMILIES)
    if family in tiny_models.FAMILIES:
        tiny_models.build(family, folder)
        template = folder / "chat_template.jinja"
        if not template.exists():
            template.write_text(_template(image="<image>"))
        return
    settings = SETTINGS.get(family, {})
    default = tf.AutoConfig.for_model(family, **settings.get("default", {}))
    processor = _processor(family, settings, _changed(default.to_dict(), settings, {}))
    values = _changed(_narrowed(default.to_dict(), processor), settings, processor.tokenizer.get_vocab())
    config = type(default).from_dict(values)
    auto_class = getattr(tf, families()[family])
    with torch.device("meta"):
        weights = auto_class.from_config(config).num_parameters()
    if weights > MOST_WEIGHTS:
        raise ValueError(f"it still has {weights} weights")
    torch.manual_seed(0)
    model = auto_class.from_config(config).float()
    _randomize(model)
    model.generation_config = tf.GenerationConfig(**_ids(processor.tokenizer, "pad", "bos", "eos"))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def load(family, folder):
    """Return the plain model in `folder`, and its processor."""
    if family in tiny_models.FAMILIES:
        return oracle.load_plain(folder)
    processor = tf.AutoProcessor.from_pretrained(folder)
    processor.chat_template = (folder / "chat_template.jinja").read_text()
    return getattr(tf, families()[family]).from_pretrained(folder, dtype=torch.float32), processor


def _changed(values, settings, vocabulary):
    """Return a config's values with the family's settings. A token stands for its id."""
    for path, value in settings.get("config", {}).items():
        *owners, name = path.split(".")
        if isinstance(value, str):
            value = vocabulary.get(value, value)
        reduce(getitem, owners, values)[name] = vocabulary if value is VOCABULARY else value
    return values


def _processor(family, settings, config):
    """Build the default processor, with the sizes of images, patches and spectra that `config` has."""
    sizes = {**config, **(config.get("audio_config") or {}), **(config.get("vision_config") or {})}
    processor_class = getattr(tf, PROCESSORS[family])
    source = inspect.getsource(inspect.getmodule(processor_class))
    named = set(re.findall(r"(?:tokenizer\.|attr\(\s*(?:self\.)?tokenizer, \")(\w+_token)(?:_id)?\b", source))
    named -= {"pad_token", "bos_token", "eos_token", "unk_token", "add_bos_token", "add_eos_token"}
    spelled = re.findall(r"\"(<[^\s\"{}<>]+>|\[[A-Z_]+\])\"", source)
    tokens = {name: _spelling(source, name) for name in sorted(named)} | settings.get("named", {})
    tokenizer = _tokenizer(*dict.fromkeys([*spelled, *settings.get("tokens", ())]), **tokens)
    components = {}
    for name in processor_class.get_attributes():
        if "tokenizer" in name:
            components[name] = tokenizer
        else:
            component_class = _component_class(family, name, settings)
            own = settings.get(name, {})
            components[name] = component_class(**_fitted(component_class(**own), sizes) | own)
    shared = {
        name: sizes[name] for name in _SHARED & inspect.signature(processor_class).parameters.keys() if name in sizes
    }
    processor = processor_class(**components, **shared | settings.get("processor", {}))
    markers = {kind: _marker(processor, kind) for kind in KINDS} | settings.get("markers", {})
    processor.chat_template = _template(**markers)
    return processor


def _spelling(source, name):
    """The processor's own default for a named token, if it has one."""
    found = re.search(rf"\b{name}\b[^\n\"]*\"(<[^\s\"{{}}<>]+>)\"", source)
    return found[1] if found else f"<{name}>"


def _fitted(component, sizes):
    """Return the arguments that give a part of a processor the model's sizes."""
    arguments = {}
    for name, source in (("patch_size", "patch_size"), ("feature_size", "num_mel_bins")):
        if isinstance(getattr(component, name, None), int):
            arguments[name] = sizes.get(source)
    if hasattr(component, "image_grid_pinpoints"):
        arguments["image_grid_pinpoints"] = sizes.get("image_grid_pinpoints")
    side = sizes.get("image_size")
    side = side[0] if isinstance(side, list) else side
    for name in ("size", "crop_size"):
        size = getattr(component, name, None)
        if side and size and size.get("height"):
            arguments[name] = _square(side)
    return {name: value for name, value in arguments.items() if value}


def _component_class(family, name, settings):
    auto = tf.models.auto
    table = auto.feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES
    if name == "image_processor":
        table = auto.image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES
    elif name == "video_processor":
        table = auto.video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES
    kin = [other for other, processor in PROCESSORS.items() if processor == PROCESSORS[family]]
    entry = settings.get("classes", {}).get(name) or next(table[other] for other in (family, *kin) if other in table)
    if isinstance(entry, dict):
        entry = entry.get("torchvision") or next(iter(entry.values()))
    return getattr(tf, entry)


def _marker(processor, kind):
    """What a chat template writes for one medium."""
    token = str(getattr(processor, f"{kind}_token", None) or "")
    if kind == "audio" and hasattr(processor, "audio_eos_token"):
        return processor.audio_bos_token + token + processor.audio_eos_token
    if kind != "audio" and hasattr(processor, "vision_start_token"):
        return processor.vision_start_token + token + processor.vision_end_token
    if hasattr(processor, "video_start_id"):
        return f"<|begin_of_{kind}|>{token}<|end_of_{kind}|>"
    return token


def _narrowed(values, processor):
    """Return a config's values for a model of width 128 and depth 2, with the processor's tokens."""
    depths = {value for name, value in values.items() if _DEPTH.search(name) and isinstance(value, int) and value > 2}
    result = {}
    for name, value in values.items():
        if name in ("per_layer_config", "dtype") or (name == "head_dim" and values.get("model_type") == "pixtral"):
            continue
        if isinstance(value, dict) and name.endswith("config"):
            value = _narrowed(value, processor)
        elif re.search("_token_(id|index)$", name):
            value = _token_id(processor, name.rpartition("_")[0], value)
        elif (
            isinstance(value, list)
            and len(value) in depths
            and re.search("types$|layers$|pattern$|sizes$|depths$", name)
        ):
            value = [value[0], next((other for other in value if other != value[0]), value[0])]
        elif isinstance(value, list) and re.search("(indexes|indices|layers|layer|layer_ids)$", name) and value:
            value = [0]
        elif type(value) is int and value > 0:
            value = _size(name, value, len(processor.tokenizer))
        result[name] = value
    return result


def _size(name, value, vocabulary):
    if name.startswith(("vocab_size", "unpadded_vocab")):
        return vocabulary + 1
    if _DEPTH.search(name):
        return min(value, 2)
    if re.search("heads?$", name):
        return 1
    if name.endswith("experts"):
        return min(value, 4)
    if re.search("^(n|topk)_group$|first_k_dense|_step$", name):
        return 1
    if re.search("experts_per_tok|top_?k_experts|moe_top_?k", name):
        return min(value, 2)
    if _WIDTH.search(name) or re.search("intermediate|ffn|mlp_dim|lora_rank", name):
        return min(value, 128)
    return value


def _token_id(processor, name, default):
    """The token that the processor has under this name. One that it lacks gets an id that no text has."""
    for owner in (processor, processor.tokenizer):
        with suppress(AttributeError, TypeError):
            if isinstance(token := getattr(owner, f"{name}_id", None), int):
                return token
            return int(processor.tokenizer.convert_tokens_to_ids(str(getattr(owner, name))))
    if edge := re.fullmatch("(image|video|vision|audio)_(start|end)_token", name):
        kind, side = edge.groups()
        for spelling in (f"<|{side.replace('start', 'begin')}_of_{kind}|>", f"<|{kind}_{side}|>"):
            if spelling in processor.tokenizer.get_added_vocab():
                return processor.tokenizer.convert_tokens_to_ids(spelling)
    return None if default is None else len(processor.tokenizer)
