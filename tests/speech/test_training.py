import json
import threading
import wave

import numpy as np
import pytest
import torch
from scipy import stats
from trl import GRPOTrainer

from fastmm import FastModel, Policy, RowError
from fastmm.engine.engine import Engine, ScoringBatch
from fastmm.engine.generation.fusion import decode_weights
from fastmm.engine.generation.sampling_params import sampling_params
from fastmm.prompts.utterance import SpeechPromptBuilder
from fastmm.speech import HttpScorer, ScorerError, SpeechEvaluation, speak
from fastmm.speech.server import make_server
from fastmm.utils import memory
from support import oracle
from support.makers import VOICE
from support.media import tone, write_audio
from support.runs import load, make_trainer, nudge, spy, trainable

pytestmark = pytest.mark.slow

END = 32 + 102
SENTENCES = [
    f"{who} {does}."
    for who in ("A cat", "The dog", "My aunt", "Rain")
    for does in ("sits", "ran off", "is here", "fell")
]


def rows_of(texts):
    return [{"text": text, "ref_audio": VOICE} for text in texts]


def loudness(waveforms, **_):
    return [float(np.mean(waveform)) for waveform in waveforms]


def plain_logprobs(model, prompt, frames, temperature):
    """One row, whole, through the talker's own attention, with full logits."""
    frames = torch.tensor(frames)
    start = model.embed(prompt.ids[None], prompt.per_token_inputs["text_ids"][None], prompt.media["input_features"])
    hidden = model.talker.model(inputs_embeds=torch.cat([start, model.embed(frames[None, :-1])], 1), use_cache=False)[0]
    logits = model.talker.codec_head(hidden[0, -len(frames) :])
    allowed = torch.arange(logits.shape[1]).expand_as(logits) < logits.shape[1] - 1024
    allowed[2:, END] = True
    return (logits.masked_fill(~allowed, -1e4) / temperature).log_softmax(1)[range(len(frames)), frames[:, 0]]


@pytest.fixture
def serving():
    servers = []

    def serve(reward):
        servers.append(server := make_server(reward))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}/score"

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.mark.every_family
def test_replayed_log_probs_equal_sampled_ones_and_depend_on_every_code(speech_checkpoints):
    model, tokenizer = load(speech_checkpoints / "base")
    nudge(model, 1)
    prompts = [SpeechPromptBuilder(tokenizer, model.config).utterance(row).encoded for row in rows_of(SENTENCES[:2])]
    prompts, engine = [prompts[0]] * 6 + [prompts[1]] * 6, Engine(model)
    torch.manual_seed(0)
    done = engine.generate(
        prompts,
        sampling_params(model.get_base_model(), {"max_new_tokens": 24, "temperature": 0.8, "logprob_temperature": 0.8}),
    )
    lengths = [len(row.tokens) for row in done]
    frames = torch.nn.utils.rnn.pad_sequence([torch.tensor(row.frames) for row in done], True, -1)
    assert min(lengths) > 2 and any(row.tokens[-1] == END for row in done) and frames.shape[2] == 16
    assert all(token < 32 or token == END for row in done for token in row.tokens)

    def replay(frames):
        return engine.score(ScoringBatch(prompts, frames[:, :, 0], lengths, None, frames, temperature=0.8))

    scores = replay(frames)
    assert scores.entropy.isfinite().all()
    for row, length in enumerate(lengths):
        assert scores.logprobs[row, :length].tolist() == pytest.approx(done[row].logprobs, abs=1e-4)
    for code in range(1, 16):
        changed = frames.clone()
        changed[0, 1, code] = (frames[0, 1, code] + 1) % 32
        difference = (replay(changed).logprobs - scores.logprobs)[0].abs()
        assert difference[:2].max() < 1e-6 and difference[2] > 1e-4


def test_a_policy_samples_and_scores_speech_in_a_loop_of_ones_own(speech_checkpoints):
    model, tokenizer = load(speech_checkpoints / "base")
    nudge(model, 1)
    policy = Policy(model, tokenizer)
    prompts = policy.encode(rows_of(SENTENCES[:2]))
    groups = policy.generate(prompts, n=2, max_new_tokens=6, temperature=0.8)
    for prompt, group, found in zip(prompts, groups, policy.logprobs(prompts, groups, 0.8), strict=True):
        for reply, logprobs in zip(group, found, strict=True):
            expected = plain_logprobs(model.get_base_model(), prompt, reply.frames, 0.8)
            torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)
    with pytest.raises(RuntimeError, match="Pass on the replies"):
        policy.logprobs(prompts[:1], [[groups[0][0].token_ids]])


def test_the_predictors_weights_are_folded_too_and_give_the_same_codes(speech_checkpoints, monkeypatch):
    model, tokenizer = load(speech_checkpoints / "base")
    base, used = model.get_base_model(), set()
    prompts = [SpeechPromptBuilder(tokenizer, model.config).utterance(row).encoded for row in rows_of(SENTENCES[:2])]
    spy(monkeypatch, decode_weights.MergedProjection, "multiply", lambda product, _: used.update(product.layers))

    def frames():
        torch.manual_seed(0)
        return [row.frames for row in Engine(model).generate(prompts, sampling_params(base, {"max_new_tokens": 16}))]

    folded = frames()
    assert {layer for layer in base.predictor.modules() if isinstance(layer, torch.nn.Linear)} <= used
    monkeypatch.setitem(memory.CPU_ALLOWANCE, "weights", 0)
    assert frames() == folded


@pytest.mark.parametrize("kind", [pytest.param("lora", marks=pytest.mark.every_family), "4-bit", "full"])
def test_the_update_equals_a_plain_computation_one_row_at_a_time(speech_checkpoints, kind):
    def fresh(*seeds):
        options = {
            "load_in_4bit": kind == "4-bit",
            "full_finetuning": kind == "full",
            "use_gradient_checkpointing": True,
        }
        model, tokenizer = FastModel.from_pretrained(speech_checkpoints / "base", dtype=torch.float32, **options)
        model = FastModel.get_peft_model(model)
        for seed in seeds:
            nudge(model, seed, 0.02)
        return model, tokenizer

    seen, start = [], () if kind == "full" else (1,)

    def reward(waveforms, sample_rate, completions, **_):
        assert sample_rate == 24_000 and all(w.dtype == np.float32 and w.ndim == 1 for w in waveforms)
        assert completions[0] == f"({len(waveforms[0]) / 24_000:.2f} s of speech)"
        rollout = trainer.fastmm.rollout
        seen.extend(zip(rollout.prompts, rollout.completions, loudness(waveforms), strict=True))
        return loudness(waveforms)

    model, tokenizer = fresh(*start)
    settings = {"gradient_accumulation_steps": 4, "max_completion_length": 20, "beta": 0.1, "temperature": 0.8}
    trainer = make_trainer(model, tokenizer, rows_of(SENTENCES[:2]), extra={"reward_funcs": reward}, **settings)
    nudge(model, 2, 0.02)
    before, reads, voices = trainable(model), [], []
    model.talker.model.text_embedding.register_forward_hook(lambda _, ids, __: reads.append(ids[0].shape[1]))
    model.speaker_encoder.fc.register_forward_hook(lambda *_: voices.append(1))
    trainer.train()
    change = {name: before[name] - weight for name, weight in trainable(model).items()}

    (policy, _), (reference, _) = fresh(*start, 2), fresh(*start)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(oracle, "row_logprobs", plain_logprobs)
        samples = [(prompt, done.frames, value) for prompt, done, value in seen]
        loss = {"beta": 0.1, "weighted_kl": getattr(trainer.args, "use_bias_correction_kl", False)}
        expected = oracle.gradient(policy, reference, samples, group=4, temperature=0.8, **loss)
    assert oracle.relative_error(change, expected) < 1e-4 and expected.keys() == change.keys()
    assert trainer._logs["prompt"][0] == SENTENCES[0] and trainer._logs["completion"][0].endswith("s of speech)")
    assert trainer.fastmm.policy.path == "shared" and len({len(frames) for _, frames, _ in samples}) > 1
    assert reads.count(len(seen[-1][0])) <= 3 and len(voices) == 1  # sampling, the reference, the policy


def test_full_fine_tuning_keeps_fp32_master_weights(speech_checkpoints):
    model, tokenizer = FastModel.from_pretrained(
        speech_checkpoints / "base", dtype=torch.bfloat16, full_finetuning=True
    )
    before = trainable(model)
    settings = {"bf16": True, "learning_rate": 1e-6, "optim": "adamw_torch", "extra": {"reward_funcs": loudness}}
    make_trainer(model, tokenizer, rows_of(SENTENCES[:1]), **settings).train()
    name = "talker.model.layers.0.mlp.up_proj.weight"
    assert model.dtype == torch.float32 and (trainable(model)[name] != before[name]).float().mean() > 0.9


def test_a_tiny_model_learns_through_a_real_http_scorer(speech_checkpoints, serving, tmp_path):
    def lasts_briefly(waveforms, sample_rate, **_):
        return [-len(waveform) / sample_rate for waveform in waveforms]

    scorer = HttpScorer(serving(lasts_briefly))
    evaluation = SpeechEvaluation(rows_of(SENTENCES[1::2]), scorer, every=100)
    settings = {"optim": "adamw_torch", "learning_rate": 0.01, "max_steps": 15, "max_completion_length": 12}
    settings |= {"num_generations": 8, "per_device_train_batch_size": 8, "output_dir": str(tmp_path)}
    extra = {"reward_funcs": scorer, "callbacks": [evaluation]}
    make_trainer(*load(speech_checkpoints / "base"), rows_of(SENTENCES[::2]), extra=extra, **settings).train()

    first, last = (json.loads((tmp_path / f"speech/step-{step}/scores.json").read_text())["scores"] for step in (0, 15))
    interval, result = stats.ttest_rel(last, first).confidence_interval(0.95), evaluation.results[-1]
    assert (result["gain_low"], result["gain_high"]) == pytest.approx(tuple(interval)) and result["gain_low"] > 0
    with wave.open(str(tmp_path / "speech/step-15/007.wav")) as file:
        assert -file.getnframes() / file.getframerate() == pytest.approx(last[7])


def test_a_scorer_that_fails_for_good_costs_no_finished_step(speech_checkpoints, serving, tmp_path):
    calls = []

    def tiring(waveforms, **_):
        calls.append(1)
        return loudness(waveforms) if len(calls) <= 8 else 1 / 0

    def trainer(reward):
        extra = {"reward_funcs": reward, "callbacks": [SpeechEvaluation(rows_of(SENTENCES[:2]), loudness)]}
        options = {"max_steps": 3, "learning_rate": 0.01, "output_dir": str(tmp_path), "extra": extra}
        return make_trainer(*load(speech_checkpoints / "base"), rows_of(SENTENCES), **options)

    with pytest.raises(ScorerError, match="ZeroDivisionError"):
        trainer(HttpScorer(serving(tiring), retries=0)).train()
    resumed = trainer(loudness)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert [log["step"] for log in resumed.state.log_history if "speech/gain" in log] == [0, 3]


def test_only_grpo_config_decides_how_code_0_is_sampled(speech_checkpoints, monkeypatch):
    given, own = [], Engine.generate
    monkeypatch.setattr(Engine, "generate", lambda *args: (given.append(args[2]), own(*args))[1])
    options = {"generation_kwargs": {"subtalker_top_k": 7}, "extra": {"reward_funcs": loudness}}
    make_trainer(*load(speech_checkpoints / "custom_voice"), [{"prompt": "Hi", "speaker": "ada"}], **options).train()
    policy, rest = given[0], given[0].other_codes
    assert (policy.top_k, policy.temperature, policy.repetition_penalty, rest.top_k, rest.temperature) == (
        0,
        1,
        1,
        7,
        0.9,
    )


def test_frames_that_do_not_match_their_tokens_are_an_error(speech_checkpoints):
    class Meddling(GRPOTrainer):
        def _compute_loss(self, model, inputs):
            return super()._compute_loss(model, {**inputs, "completion_ids": (inputs["completion_ids"] + 1) % 32})

    options = {"trainer_class": Meddling, "extra": {"reward_funcs": loudness}}
    with pytest.raises(RuntimeError, match="frames that were sampled"):
        make_trainer(*load(speech_checkpoints / "base"), rows_of(["Hi"]), **options).train()


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        ("base", {"text": "Hi"}, "a recording in `ref_audio`"),
        ("base", {"text": " ", "ref_audio": VOICE}, "needs its sentence"),
        ("base", {"text": "Hi", "ref_audio": "gone.wav"}, "gone.wav does not exist"),
        ("base", {"text": "Hi", "ref_audio": VOICE, "language": "Elvish"}, "'english', 'german'"),
        ("custom_voice", {"text": "Hi", "speaker": "cy"}, r"\['ada', 'bo'\]"),
    ],
)
def test_a_bad_row_is_named_with_its_remedy(speech_checkpoints, kind, row, message):
    with pytest.raises(RowError, match=f"Row 0.*{message}"):
        make_trainer(*load(speech_checkpoints / kind), [row]).train()


def test_a_recording_may_be_any_audio_file_and_it_decides_the_voice(speech_checkpoints, tmp_path):
    files = [write_audio(tmp_path / f"{hertz}.flac", tone(1, hertz, 44_100), 44_100) for hertz in (200, 3000)]
    rows = [{"text": "Hi", "audio": file} for file in (*files, files[0])]
    greedy = {"do_sample": False, "subtalker_dosample": False, "max_new_tokens": 4}
    (low, high, again), _ = speak(*load(speech_checkpoints / "base"), rows, **greedy)
    assert np.array_equal(low, again) and not np.array_equal(low, high)


def test_different_sounds_of_one_length_are_no_collapse(speech_checkpoints, said):
    def rarely(waveforms, **_):
        return [float(row == 0) for row in range(len(waveforms))]

    settings = {"max_completion_length": 3, "generation_kwargs": {"min_new_tokens": 3}, "learning_rate": 1e-6}
    settings |= {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1, "max_steps": 11}
    model, tokenizer = load(speech_checkpoints / "base")
    make_trainer(model, tokenizer, rows_of(SENTENCES[:2]), extra={"reward_funcs": rarely}, **settings).train()
    assert not [line for line in said if "stopped exploring" in line]
