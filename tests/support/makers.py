"""Qwen3-TTS through its makers' package, on their stack. Nothing here imports fastmm.

python -m support.makers build FOLDER      tiny checkpoints in the published format, and what they compute
python -m support.makers speak CHECKPOINT OUTPUT
python -m support.makers time FOLDER FRAMES      a larger checkpoint, and the seconds for 8 rollouts
"""

import json
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import pre_tokenizers

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<tts_pad>", "<tts_text_bos>", "<tts_text_eod>"]
GREEDY = {"do_sample": False, "subtalker_dosample": False, "repetition_penalty": 1.05}
FRAMES = 12
VOICE = {"array": (0.4 * np.sin(np.linspace(0, 50, 12_000) ** 2)).astype(np.float32), "sampling_rate": 24_000}
CASES = {  # name -> checkpoint, row
    "recording": ("base", {"text": "Good morning.", "ref_audio": VOICE}),
    "language": ("base", {"text": "Guten Morgen, Köln!", "ref_audio": VOICE, "language": "German"}),
    "speaker": ("custom_voice", {"text": "Hello there", "speaker": "Ada"}),
    "dialect": ("custom_voice", {"text": "你好", "speaker": "bo"}),
}


def decoder(width, layers, heads, head_width):
    shape = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers, "head_dim": head_width}
    return {**shape, "num_attention_heads": heads, "num_key_value_heads": heads // 2, "rope_theta": 1000}


def settings(kind, large, first_special):
    codes = 2048 if large else 32
    talker = decoder(512, 8, 8, 64) if large else decoder(64, 2, 4, 24)
    predictor = decoder(512, 2, 8, 64) if large else decoder(64 if kind == "base" else 32, 1, 2, 16)
    names = ("pad", "bos", "eos_token", "think", "nothink", "think_bos", "think_eos")
    talker |= {f"codec_{name}_id": codes + 100 + at for at, name in enumerate(names)}
    talker |= {
        "vocab_size": codes + 1024,
        "text_vocab_size": 300,
        "text_hidden_size": 48,
        "num_code_groups": 16,
        "code_predictor_config": {**predictor, "vocab_size": codes, "num_code_groups": 16},
        "rope_scaling": {
            "rope_type": "default",
            "interleaved": True,
            "mrope_section": [12, 10, 10] if large else [4, 4, 4],
        },
        "codec_language_id": {"english": codes + 2, "german": codes + 5, "sichuan_dialect": codes + 14},
        "spk_id": {} if kind == "base" else {"ada": codes + 900, "bo": codes + 901},
        "spk_is_dialect": {} if kind == "base" else {"ada": False, "bo": "sichuan_dialect"},
    }
    speaker = {"enc_dim": talker["hidden_size"], "enc_channels": [16, 16, 16, 16, 48], "enc_se_channels": 8}
    config = {"model_type": "qwen3_tts", "architectures": ["Qwen3TTSForConditionalGeneration"], "tts_model_type": kind}
    config |= {"tts_model_size": "0b6", "tokenizer_type": "qwen3_tts_tokenizer_12hz"}
    config |= {f"tts_{name}_token_id": first_special + 3 + at for at, name in enumerate(("pad", "bos", "eos"))}
    vocoder = {**decoder(16, 2, 2, 12), "num_key_value_heads": 2, "latent_dim": 24, "codebook_dim": 16}
    vocoder |= {"codebook_size": codes, "decoder_dim": 32, "sliding_window": 5, "num_quantizers": 16}
    encoder = {"hidden_size": 16, "num_filters": 2, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
    encoder |= {"num_key_value_heads": 2, "intermediate_size": 16, "codebook_size": 32, "codebook_dim": 8}
    encoder |= {"vector_quantization_hidden_dimension": 8, "upsample_groups": 16}
    codec = {"model_type": "qwen3_tts_tokenizer_12hz", "output_sample_rate": 24_000}
    return (
        {**config, "talker_config": talker, "speaker_encoder_config": speaker},
        {**codec, "decoder_config": vocoder, "encoder_config": encoder},
    )


def write(folder, model, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:  # at the stock scale, the decoder ignores its codes
            weight.data.normal_(std=(0.6 if name.startswith("decoder.decoder") else 1) * weight[0].numel() ** -0.5)
        else:
            weight.data += 0.1 * torch.rand_like(weight)
    save_file(
        {name: value.contiguous() for name, value in model.state_dict().items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def build(folder, kind, large=False):
    from qwen_tts.core import Qwen3TTSTokenizerV2Config, Qwen3TTSTokenizerV2Model
    from qwen_tts.core.models import Qwen3TTSConfig, Qwen3TTSForConditionalGeneration

    torch.manual_seed(0)
    word = "assistant"  # one token, as the layout of a prompt assumes
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(word[:end] for end in range(2, len(word) + 1))]
    config, codec = settings(kind, large, len(pieces))
    added = {
        len(pieces) + at: {"content": token, "special": True, "normalized": False} for at, token in enumerate(SPECIAL)
    }
    tokenizer = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added, "eos_token": SPECIAL[2]}
    sampling = {"do_sample": True, "temperature": 0.9, "top_k": 50, "repetition_penalty": 1.05, "max_new_tokens": 8192}
    write(
        folder,
        Qwen3TTSForConditionalGeneration(Qwen3TTSConfig(**json.loads(json.dumps(config)))),
        config=config,
        generation_config={**sampling, "subtalker_dosample": True, "subtalker_temperature": 0.9, "subtalker_top_k": 50},
        preprocessor_config={"processor_class": "Qwen3TTSProcessor"},
        tokenizer_config={**tokenizer, "pad_token": SPECIAL[0], "unk_token": None},
        vocab={piece: at for at, piece in enumerate(pieces)},
    )
    (folder / "merges.txt").write_text("".join(f"{word[:end]} {word[end]}\n" for end in range(1, len(word))))
    extractor = {"feature_extractor_type": "EncodecFeatureExtractor", "sampling_rate": 24_000, "feature_size": 1}
    write(
        folder / "speech_tokenizer",
        Qwen3TTSTokenizerV2Model(Qwen3TTSTokenizerV2Config(**codec)),
        config=codec,
        preprocessor_config=extractor,
    )


def load(folder):
    from qwen_tts import Qwen3TTSModel

    return Qwen3TTSModel.from_pretrained(str(folder), dtype=torch.float32)


def speak(tts, row):
    """Through the package's own front door, watching what passes inside."""
    seen = {}
    generate, talk = tts.model.generate, tts.model.talker.generate

    def watched_generate(**options):
        codes, hidden = generate(**options)
        seen.update(codes=codes[0], logits=tts.model.talker.codec_head(hidden[0]))
        seen.update(speaker=(options.get("voice_clone_prompt") or {}).get("ref_spk_embedding", [None])[0])
        return codes, hidden

    def watched_talk(**options):
        seen.update(prompt=options["inputs_embeds"])
        return talk(**options)

    options = {"language": row.get("language"), "non_streaming_mode": True, "max_new_tokens": FRAMES + 1, **GREEDY}
    with (
        mock.patch.object(tts.model, "generate", watched_generate),
        mock.patch.object(tts.model.talker, "generate", watched_talk),
    ):
        if "speaker" in row:
            waveforms, _ = tts.generate_custom_voice(row["text"], row["speaker"], **options)
        else:
            voice = (VOICE["array"], VOICE["sampling_rate"])
            waveforms, _ = tts.generate_voice_clone(row["text"], ref_audio=voice, x_vector_only_mode=True, **options)
    return {**seen, "waveform": torch.from_numpy(waveforms[0])}


def main(command, folder, extra=None):
    import transformers.modeling_utils  # noqa: F401 - it must find the next ones missing

    # Only the 25 Hz codec uses these.
    for name in ("sox", "onnxruntime", "torchaudio", "torchaudio.compliance", "torchaudio.compliance.kaldi"):
        sys.modules[name] = mock.MagicMock(__spec__=mock.MagicMock())
    folder = Path(folder)
    if command == "speak":
        torch.save(speak(load(folder), CASES["recording"][1]), extra)
    elif command == "time":
        build(folder, "custom_voice", large=True)
        tts, times = load(folder), []
        ids = tts._tokenize_texts([tts._build_assistant_text(CASES["speaker"][1]["text"])] * 8)
        for _ in range(4):
            start = time.perf_counter()
            options = {"max_new_tokens": int(extra) + 1, "eos_token_id": 3000}  # which is never sampled
            codes, _ = tts.model.generate(
                ids, languages=["auto"] * 8, speakers=["ada"] * 8, non_streaming_mode=True, **options
            )
            times.append(time.perf_counter() - start)
            assert max(map(len, codes)) == int(extra)
        print(f"\n{statistics.median(times[1:])}")
    else:
        for kind in ("base", "custom_voice"):
            build(folder / kind, kind)
        models = {kind: load(folder / kind) for kind in ("base", "custom_voice")}
        expected = {name: speak(models[kind], row) for name, (kind, row) in CASES.items()}
        frames = torch.randint(32, (330, 16))  # more than one of the decoder's chunks
        sound = models["base"].model.speech_tokenizer.decode([{"audio_codes": frames}])[0][0]
        torch.save({**expected, "long": {"codes": frames, "waveform": torch.from_numpy(sound)}}, folder / "expected.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
