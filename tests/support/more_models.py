"""Tiny checkpoints that each do one unusual thing: text decoders, and image-text models that fastmm does not name."""

from functools import partial

import transformers as tf

from support.tiny_models import VIT, _ids, _rope, _square, _template, _text, _tokenizer


def _decoder(config_class, **settings):
    tokenizer = _tokenizer()
    tokenizer.chat_template = _template()
    return getattr(tf, config_class)(**_text(tokenizer, **settings)), tokenizer


def _llava_next():
    tokenizer = _tokenizer(image_token="<image>")
    grids = [[32, 64], [64, 32], [64, 64]]
    config = tf.LlavaNextConfig(
        text_config=_text(tokenizer, model_type="llama"),
        vision_config={**VIT, "model_type": "clip_vision_model", "image_size": 32, "patch_size": 8},
        image_token_index=tokenizer.image_token_id,
        image_grid_pinpoints=grids,
    )
    pixels = tf.LlavaNextImageProcessor(size={"shortest_edge": 32}, crop_size=_square(32), image_grid_pinpoints=grids)
    return config, tf.LlavaNextProcessor(
        pixels,
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_template(image="<image>"),
    )


def _internvl():
    tokenizer = _tokenizer(
        start_image_token="<img>", end_image_token="</img>", context_image_token="<IMG_CONTEXT>", video_token="<video>"
    )
    config = tf.InternVLConfig(
        text_config=_text(tokenizer, model_type="qwen2"),
        vision_config={**VIT, "image_size": [32, 32], "patch_size": [8, 8]},
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
    )
    return config, tf.InternVLProcessor(
        tf.GotOcr2ImageProcessor(size=_square(32), crop_to_patches=True, max_patches=4),
        tokenizer,
        tf.InternVLVideoProcessor(size=_square(32)),
        image_seq_length=4,
        chat_template=_template(image="<IMG_CONTEXT>", video="<video>"),
    )


def _mllama():
    tokenizer = _tokenizer("<|python_tag|>", image_token="<|image|>")
    config = tf.MllamaConfig(
        text_config=_text(tokenizer, num_hidden_layers=3, cross_attention_layers=[1], **_rope()),
        vision_config={
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_global_layers": 1,
            "attention_heads": 2,
            "image_size": 32,
            "patch_size": 8,
            "intermediate_layers_indices": [0],
            "vision_output_dim": 64,
        },
        **_ids(tokenizer, "image", suffix="index"),
    )
    pixels = tf.MllamaImageProcessor(size=_square(32))
    return config, tf.MllamaProcessor(pixels, tokenizer, chat_template=_template(image="<|image|>"))


def _paligemma():
    needs_gemmas = "GemmaTokenizerFast" in getattr(tf.PaliGemmaProcessor, "tokenizer_class", ())  # transformers 4
    cls = tf.GemmaTokenizerFast if needs_gemmas else tf.PreTrainedTokenizerFast
    tokenizer = _tokenizer(cls=cls, image_token="<image>")
    config = tf.PaliGemmaConfig(
        text_config=_text(tokenizer, model_type="gemma", head_dim=16),
        vision_config={**VIT, "image_size": 32, "patch_size": 8, "vision_use_head": False},
        projection_dim=64,
        hidden_size=64,
        **_ids(tokenizer, "image", suffix="index"),
    )
    pixels = tf.SiglipImageProcessor(size=_square(32))
    pixels.image_seq_length = 16
    return config, tf.PaliGemmaProcessor(pixels, tokenizer)


_WINDOWS = {"head_dim": 16, "sliding_window": 6}
_EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}

FAMILIES = {
    "llama": partial(_decoder, "LlamaConfig"),
    "tied": partial(_decoder, "Qwen3Config", head_dim=16, tie_word_embeddings=True),
    "softcapped": partial(
        _decoder,
        "Gemma2Config",
        final_logit_softcapping=2.0,
        attn_logit_softcapping=1.0,
        query_pre_attn_scalar=16,
        **_WINDOWS,
    ),
    "scaled": partial(_decoder, "GraniteConfig", logits_scaling=0.5),
    "biased": partial(_decoder, "PhiConfig"),
    "sinks": partial(
        _decoder, "GptOssConfig", num_local_experts=4, **_EXPERTS | {"router_aux_loss_coef": 0.0}, **_WINDOWS
    ),
    "experts": partial(_decoder, "Qwen3MoeConfig", num_experts=4, moe_intermediate_size=32, **_EXPERTS),
    "shared_expert": partial(
        _decoder,
        "Qwen2MoeConfig",
        num_hidden_layers=3,
        num_experts=4,
        moe_intermediate_size=32,
        shared_expert_intermediate_size=32,
        **_EXPERTS,
    ),
    "convolutional": partial(_decoder, "Lfm2Config", layer_types=["conv", "full_attention"]),
    "growing_rope": partial(_decoder, "LlamaConfig", **_rope("dynamic", factor=2.0)),
    "llava_next": _llava_next,
    "internvl": _internvl,
    "mllama": _mllama,
    "paligemma": _paligemma,
}
