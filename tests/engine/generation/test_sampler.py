import json
import shutil

import pytest
import torch
import transformers

from fastmm.engine.engine import Engine
from fastmm.engine.generation.sampler import Sampler
from fastmm.engine.generation.sampling_params import SamplingParams
from fastmm.prompts.builder import PromptBuilder
from support import oracle
from support.data import image_rows, text_rows
from support.runs import load, make_trainer, one_step

QWEN = ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen2_5_omni", "qwen3_omni_moe"]
VISION = [*QWEN, "llava", "llava_next", "gemma3", "gemma3n", "gemma4", "smolvlm", "idefics3", "internvl", "mllama"]
TEXT = ["llama", "tied", "softcapped", "scaled", "biased", "sinks", "experts", "convolutional"]


def completions(trainer):
    trainer.train()
    return [ids for _, ids, _ in trainer.reward_funcs[0].seen]


def favour(model, tokens, by=100.0):
    def add(module, args, logits):
        return logits + by * torch.isin(torch.arange(logits.shape[-1]), torch.tensor(tokens))

    model.get_output_embeddings().register_forward_hook(add)


def with_generation_config(folder, target, **settings):
    shutil.copytree(folder, target, dirs_exist_ok=True)
    path = target / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return target


@pytest.mark.every_family
@pytest.mark.parametrize("family", [*VISION, *TEXT])
def test_greedy_rollouts_equal_generate_token_for_token(checkpoint, family):
    model, processor = oracle.load_plain(checkpoint(family))
    _, meanings = text_rows(3) if family in TEXT else image_rows(2, 0, 1)
    engine = Engine(model)
    never = tuple(engine.runner.structure.placeholder_ids.values())
    ends = tuple(range(0, 250, 60))
    sampling = SamplingParams(
        70, ends, pad_token_id=256, do_sample=False, repetition_penalty=1.5, suppress_tokens=never
    )
    prompts = [PromptBuilder(processor).encode(meaning) for meaning in meanings]
    which = [0, 0, 1, 2, 2, 2]
    found = [completion.tokens for completion in engine.generate([prompts[index] for index in which], sampling)]

    expected = []
    for meaning in meanings:
        inputs = oracle.encode(processor, meaning)
        options = {"eos_token_id": ends, "repetition_penalty": 1.5, "suppress_tokens": never or None}
        output = model.generate(**inputs, max_new_tokens=70, do_sample=False, **options)
        expected.append(output[0, inputs["input_ids"].shape[1] :].tolist())
    assert found == [expected[index] for index in which]
    assert engine.path == ("fallback" if family == "mllama" else "shared")


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.6},
        {"top_k": 3},
        {"top_p": 0.7, "temperature": 1.5},
        {"min_p": 0.3},
        {"repetition_penalty": 2.0},
    ],
)
def test_the_sampled_distribution_is_the_one_that_transformers_defines(settings):
    logits, prompt, draws = torch.tensor([2.0, 1.5, 1.0, 0.3, -0.5, -1.0]), torch.tensor([0, 4]), 20_000
    steps = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    expected = logits[None].clone()
    for name in (name for name in steps if name in settings):
        expected = steps[name](settings[name])(prompt[None], expected)
    expected = expected[0].softmax(0)

    torch.manual_seed(0)
    batch = logits.repeat(draws, 1)
    sampler = Sampler(SamplingParams(1, (), 0, **settings), 6, batch.device)
    uniform, lengths = torch.rand(draws, 1, dtype=torch.float64), torch.zeros(draws, dtype=torch.long)
    tokens = sampler.sample(batch, None, uniform, lengths, sampler.seen(prompt, draws))[0][:, 0]
    share = tokens.bincount(minlength=6) / draws
    assert ((share - expected).abs() <= 4 * (expected * (1 - expected) / draws).sqrt()).all()


@pytest.mark.parametrize("extra", [{}, {"no_repeat_ngram_size": 3}], ids=["own loop", "generate"])
def test_placeholders_are_never_sampled_even_beside_the_users_own_list(checkpoint, extra):
    model, processor = load(checkpoint("qwen2_5_omni"))
    banned = [model.config.image_token_id, model.config.video_token_id, model.config.audio_token_id, 7]
    favour(model, banned)
    favour(model, [8], by=50.0)
    trainer = make_trainer(model, processor, image_rows(1)[0], generation_kwargs={"suppress_tokens": [7], **extra})
    sampled = {token for ids in completions(trainer) for token in ids}
    assert 8 in sampled and not sampled & set(banned)


@pytest.mark.parametrize("extra", [{}, {"no_repeat_ngram_size": 3}], ids=["own loop", "generate"])
def test_any_of_the_checkpoints_end_tokens_ends_a_completion(checkpoint, tmp_path, extra):
    ends = list(range(100, 150))
    folder = with_generation_config(checkpoint("llava"), tmp_path, eos_token_id=ends)
    step = one_step(folder, *image_rows(2, 1), generation_kwargs=extra, max_completion_length=12)
    assert step.error < 1e-4
    sampled = [ids for _, ids, _ in step.samples]
    assert len({ids[-1] for ids in sampled} & set(ends)) > 1
    assert not any(set(ids[:-1]) & set(ends) for ids in sampled)


@pytest.mark.parametrize("extra", [{}, {"no_repeat_ngram_size": 3}], ids=["own loop", "generate"])
def test_the_checkpoints_own_sampling_settings_are_ignored(checkpoint, tmp_path, extra):
    opinions = {"do_sample": True, "top_k": 1, "repetition_penalty": 9.0, "min_p": 0.9, "typical_p": 0.1}
    folders = checkpoint("llava"), with_generation_config(checkpoint("llava"), tmp_path, **opinions)
    rows = image_rows(1)[0]
    plain, opinionated = (completions(make_trainer(*load(f), rows, generation_kwargs=extra)) for f in folders)
    assert plain == opinionated
    assert len(set(map(tuple, plain))) == 4


def test_an_option_that_only_generate_has_is_honoured_with_one_notice(checkpoint, said):
    forced = {"forced_eos_token_id": 99, "min_new_tokens": 6}
    trainer = make_trainer(*load(checkpoint("qwen3_vl")), image_rows(2)[0], max_steps=2, generation_kwargs=forced)
    assert {ids[-1] for ids in completions(trainer)} == {99}
    assert sum("forced_eos_token_id" in line for line in said) == 1


def test_the_seed_decides_the_completions(checkpoint):
    runs = [completions(make_trainer(*load(checkpoint("llama")), text_rows(1)[0], seed=seed)) for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]
