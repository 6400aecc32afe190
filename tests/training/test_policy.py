"""`Policy` in a loop of one's own: it is exact, reads each prompt once, and never works with stale weights."""

import copy
import gc
import pickle
import runpy
import weakref
from functools import partial

import pytest
import torch
import transformers
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import fastmm
from fastmm import FastModel, Policy
from fastmm.engine.engine import Engine
from fastmm.engine.generation.fusion import decode_weights
from fastmm.prompts.settings import recorded_inputs
from support import oracle
from support.data import image_rows, picture, text_rows
from support.gpu_mode import gpu_mode
from support.processes import ROOT
from support.runs import Work, load, make_trainer, nudge, plain_twin, trainable

TOKENS = [[[50, 51, 52], [53], []], [], [[54, 55], [54, 55]]]


def gradients(model):
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}


def flat(groups):
    return torch.cat([values for group in groups for values in group])


def plain_logprobs(model, folder, meanings, groups, temperature=1.0):
    """The plain twin, and what it gives each token, one row at a time."""
    plain, processor = plain_twin(model, folder)
    rows = [
        oracle.row_logprobs(plain, oracle.encode(processor, meaning), tokens, temperature)
        for meaning, group in zip(meanings, groups, strict=True)
        for tokens in group
        if tokens
    ]
    return plain, torch.cat(rows)


def questions(*texts):
    """Rows about one picture, and what each means."""
    image = picture(0)
    meanings = [
        [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": text}]}]
        for text in texts
    ]
    return [{"prompt": meaning} for meaning in meanings], meanings


@pytest.fixture
def llava(checkpoint):
    model, processor = load(checkpoint("llava"))
    nudge(model, 1)
    return model, processor


@pytest.mark.parametrize(
    "family", [pytest.param("qwen2_5_vl", marks=pytest.mark.every_family), "qwen3_5", "gemma3", "llama", "mllama"]
)
def test_logprobs_and_their_gradient_are_the_plain_models(checkpoint, family):
    model, processor = load(checkpoint(family))
    nudge(model.train(), 1)
    rows, meanings = text_rows(3) if family == "llama" else image_rows(2, 1, 1)
    policy, work = Policy(model, processor), Work(model)
    prompts = policy.encode(rows)
    found = policy.logprobs(prompts, TOKENS, temperature=0.7)
    plain, expected = plain_logprobs(model, checkpoint(family), meanings, TOKENS, 0.7)
    assert [list(map(len, group)) for group in found] == [list(map(len, group)) for group in TOKENS]
    torch.testing.assert_close(flat(found), expected, atol=1e-4, rtol=0)

    weights = torch.linspace(-1, 2, len(expected))
    (flat(found) @ weights).backward()
    (expected @ weights).backward()
    assert oracle.relative_error(gradients(model), gradients(plain)) < 1e-4
    assert policy.path == ("fallback" if family == "mllama" else "shared")
    if family != "mllama":
        work.lengths.clear()
        policy.logprobs(prompts, TOKENS)
        assert sum(work.lengths.values()) == 2  # of the three prompts, one has no completion


@pytest.mark.parametrize("family", ["llava", "mllama"])
def test_hidden_states_give_a_loss_over_the_whole_vocabulary(checkpoint, family):
    model, processor = load(checkpoint(family))
    nudge(model.train(), 1)
    rows, meanings = image_rows(2, 1, 1)
    policy = Policy(model, processor)
    states = policy.hidden_states(policy.encode(rows), TOKENS)
    targets = torch.tensor([token for group in TOKENS for tokens in group for token in tokens])
    found = model.get_output_embeddings()(flat(states)).log_softmax(1)[range(len(targets)), targets]
    plain, expected = plain_logprobs(model, checkpoint(family), meanings, TOKENS)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    found.sum().backward()
    expected.sum().backward()
    assert oracle.relative_error(gradients(model), gradients(plain)) < 1e-4


def test_questions_on_one_picture_share_it_also_under_autograd_grad(checkpoint, llava):
    model, processor = llava
    rows, meanings = questions("What is it?", "How many are there?")
    policy, groups = Policy(model, processor), [[[50, 51]], [[52, 53, 54]]]
    prompts = policy.encode(rows)
    policy.logprobs(prompts[:1], groups[:1])  # alone, which must not keep it from sharing later
    policy.logprobs(prompts, groups)  # with the first-use checks
    work, weights = Work(model), {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    found = torch.autograd.grad(flat(policy.logprobs(prompts, groups)).sum(), list(weights.values()), allow_unused=True)
    assert sum(work.lengths.values()) == 1 and max(work.lengths) < min(map(len, prompts))
    plain, expected = plain_logprobs(model, checkpoint("llava"), meanings, groups)
    expected.sum().backward()
    by_name = {name: gradient for name, gradient in zip(weights, found, strict=True) if gradient is not None}
    assert oracle.relative_error(by_name, gradients(plain)) < 1e-4


def test_the_example_makes_the_trainers_update(checkpoint, monkeypatch):
    example = runpy.run_path(str(ROOT / "examples/own_loop.py"))
    own_generate = Engine.generate
    monkeypatch.setattr(Engine, "generate", lambda *args: (torch.manual_seed(0), own_generate(*args))[1])
    rows = [{**row, "answer": number} for number, row in enumerate(image_rows(2, 1)[0])]

    def reward(completions, answer, **_):
        texts = [text if isinstance(text, str) else text[0]["content"] for text in completions]
        return [float((sum(text.encode()) + number) % 3) for text, number in zip(texts, answer, strict=True)]

    (model, processor), (twin, _) = (load(checkpoint("qwen2_5_vl")) for _ in range(2))
    for each in (model, twin):
        nudge(each, 1)
    settings = {"num_generations": example["GROUP"], "max_completion_length": example["MAX_NEW_TOKENS"]}
    settings |= {"temperature": example["TEMPERATURE"], "beta": example["BETA"], "max_steps": 2}
    settings |= {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4, "learning_rate": 0.3}
    before = trainable(model)
    make_trainer(twin, processor, rows, extra={"reward_funcs": reward}, **settings).train()

    policy = Policy(model.train(), processor)
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.3)
    for _ in range(2):  # in the second, the KL term has a gradient
        example["backward"](policy, rows, reward)
        optimizer.step()
        optimizer.zero_grad()
    found, expected = ({name: now - before[name] for name, now in trainable(each).items()} for each in (model, twin))
    assert oracle.relative_error(found, expected) < 1e-4 and policy.path == "shared"


def test_a_ddp_model_reduces_the_gradients_of_each_call(checkpoint):
    model, processor = load(checkpoint("llava"), finetune_vision_layers=False)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapped, reduced = torch.nn.parallel.DistributedDataParallel(model.train()), []

        def counted(state, bucket):
            reduced.append(bucket.buffer().numel())
            return allreduce_hook(state, bucket)

        wrapped.register_comm_hook(None, counted)
        policy = Policy(wrapped, processor)
        prompts = policy.encode(image_rows(1)[0])
        for _ in range(2):
            groups = policy.generate(prompts, n=2, max_new_tokens=3, temperature=1.0)
            flat(policy.logprobs(prompts, groups)).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert sum(reduced) == 2 * sum(weight.numel() for weight in trainable(model).values()) and policy.path == "shared"


def test_each_policy_has_the_reference_that_it_began_with(llava):
    rows, groups = image_rows(1)[0], [[[50, 51]]]
    first = Policy(*llava)
    prompts = first.encode(rows)
    at_first = flat(first.logprobs(prompts, groups))
    nudge(llava[0], 2)
    second = Policy(*llava)
    at_second = flat(second.logprobs(prompts, groups))
    nudge(llava[0], 3)
    now = flat(first.logprobs(prompts, groups))
    for policy, expected in ((first, at_first), (second, at_second)):
        with policy.reference():
            found = flat(policy.logprobs(prompts, groups))
        assert not found.requires_grad and not torch.allclose(found, now)
        torch.testing.assert_close(found, expected.detach())
    assert flat(first.logprobs(prompts, groups)).equal(now) and first.engine is second.engine
    with pytest.raises(RuntimeError, match="keep_reference"), Policy(*llava, keep_reference=False).reference():
        pass


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5"])
def test_the_first_call_samples_from_the_checks_prefill_and_spreads_its_products_over_threads(
    checkpoint, monkeypatch, request, family
):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    (model, processor), (rows, meanings) = oracle.load_plain(checkpoint(family)), image_rows(1, 2)
    work, products, own = Work(model), set(), decode_weights._linear_by_blocks
    monkeypatch.setattr(decode_weights, "_linear_by_blocks", lambda x, **k: products.add(x.shape[:2]) or own(x, **k))
    groups = fastmm.generate(model, processor, rows, n=3, max_new_tokens=4, min_new_tokens=4, temperature=1.0)
    inputs = [oracle.encode(processor, meaning) for meaning in meanings]
    first, second = (row["input_ids"].shape[1] for row in inputs)
    assert work.lengths[first] == work.lengths[second] == 1 and {(6, 1), (1, second)} <= products
    for row, group in zip(inputs, groups, strict=True):
        for reply in group:
            assert reply.logprobs == pytest.approx(oracle.row_logprobs(model, row, reply.token_ids).tolist(), abs=1e-4)


def test_replies_are_those_of_generate(llava):
    rows, policy = image_rows(1, 2)[0], Policy(*llava)
    settings = {"n": 3, "max_new_tokens": 5, "temperature": 0.8, "top_k": 40, "seed": 4}
    prompts = policy.encode(rows)
    groups = policy.generate(prompts, **settings)
    assert groups == fastmm.generate(*llava, rows, **settings)
    sampled = torch.tensor([logprob for group in groups for reply in group for logprob in reply.logprobs])
    torch.testing.assert_close(flat(policy.logprobs(prompts, groups)), sampled, atol=1e-4, rtol=0)
    assert not any(prompt.encoded for prompt in prompts)


@pytest.mark.parametrize("trains_encoder", [False, True])
def test_later_calls_neither_check_the_model_nor_encode_the_picture_again(checkpoint, trains_encoder):
    model, processor = load(checkpoint("llava"), finetune_vision_layers=trains_encoder)
    first, *others = questions("What is it?", "How many?", "Which colour?")[0]
    fastmm.generate(model, processor, [first], max_new_tokens=2)
    work = Work(model)
    fastmm.generate(model, processor, others[:1], max_new_tokens=2)
    fastmm.evaluate(model, processor, others[1:], lambda completions, **_: [0.0], max_new_tokens=2)
    assert work.encoder_calls == 0 and sum(work.lengths.values()) == 2
    Policy(model, processor).release()
    fastmm.generate(model, processor, [first], max_new_tokens=2)
    assert work.encoder_calls == 1 and sum(work.lengths.values()) == 3


def _write_through_data(model):
    for name, weight in model.named_parameters():
        if "vision_tower" in name and "mlp" in name:
            weight.data.mul_(1.5)


def _halve_the_adapter(model):
    for module in model.modules():
        if hasattr(module, "scale_layer"):
            module.scale_layer(0.5)


CHANGES = {
    "a step": lambda model: nudge(model, 5),
    "a write through .data": _write_through_data,
    "the adapter's scale": _halve_the_adapter,
    "no adapter": lambda model: model.base_model.disable_adapter_layers(),
    "no more adapter": lambda model: model.unload(),
}


@pytest.mark.parametrize("trains_encoder", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_call_sees_whatever_was_done_to_the_model_since_the_last(checkpoint, change, trains_encoder):
    model, processor = load(checkpoint("llava"), finetune_vision_layers=trains_encoder)
    nudge(model, 1)
    rows, meanings = image_rows(1)
    ((before,),) = fastmm.generate(model, processor, rows, max_new_tokens=20)
    model = CHANGES[change](model) or model
    ((after,),) = fastmm.generate(model, processor, rows, max_new_tokens=20)
    expected = oracle.row_logprobs(model, oracle.encode(processor, meanings[0]), after.token_ids)
    assert after.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    assert after.logprobs != pytest.approx(before.logprobs, abs=1e-4)


def test_an_adapter_on_the_head_counts_once_after_it_is_merged(checkpoint):
    model, processor = load(checkpoint("llava"), target_modules=["q_proj", "lm_head"])
    nudge(model, 1)
    policy = Policy(model, processor)
    prompts, groups = policy.encode(image_rows(1)[0]), [[[50, 51, 52]]]
    before = flat(policy.logprobs(prompts, groups))
    model.merge_adapter()
    torch.testing.assert_close(flat(policy.logprobs(prompts, groups)), before, atol=1e-4, rtol=0)


def test_a_model_trains_after_it_has_generated_in_inference_mode_and_got_an_adapter(checkpoint, said):
    model, processor = FastModel.from_pretrained(checkpoint("llava"), dtype=torch.float32, load_in_4bit=False)
    rows = image_rows(1)[0]
    fastmm.generate(model, processor, rows, max_new_tokens=2)
    model = FastModel.get_peft_model(model, r=4, finetune_vision_layers=False)
    with torch.inference_mode():
        fastmm.generate(model, processor, rows, max_new_tokens=2)
    work, before = Work(model), trainable(model)
    make_trainer(model, processor, rows).train()
    assert oracle.relative_error(trainable(model), before) > 0 and work.encoder_calls == 0
    assert sum("runs on the shared path" in line for line in said) == 1


def test_a_reward_that_generates_with_the_policy_leaves_the_update_as_it_is(checkpoint):
    changes = []
    for generates in (False, True):
        model, processor = load(checkpoint("llava"))
        nudge(model, 1)
        rows = image_rows(1)[0]

        def reward(completion_ids, generates=generates, model=model, processor=processor, rows=rows, **_):
            if generates:
                with model.disable_adapter():
                    fastmm.generate(model, processor, rows, max_new_tokens=3)
            return [float(sum(ids) % 5) for ids in completion_ids]

        before = trainable(model)
        make_trainer(model, processor, rows, extra={"reward_funcs": reward}).train()
        changes.append({name: weight - before[name] for name, weight in trainable(model).items()})
    assert oracle.relative_error(*changes) < 1e-6


def test_weights_that_change_after_sampling_are_scored_afresh(checkpoint, llava):
    model, processor = llava
    (rows, meanings), twins, samples = image_rows(1), [], []

    def reward(completion_ids, **_):
        for weight in model.parameters():
            weight.data.mul_(1.5 if weight.requires_grad else 1)
        twins.append((*plain_twin(model, checkpoint("llava")), trainable(model)))
        samples.extend((ids, float(sum(ids) % 5)) for ids in completion_ids)
        return [reward for _, reward in samples]

    trainer = make_trainer(model, processor, rows, extra={"reward_funcs": reward})
    trainer.train()
    ((plain, plain_processor, before),) = twins
    inputs = oracle.encode(plain_processor, meanings[0])
    given = [(inputs, *sample) for sample in samples]
    expected = oracle.gradient(plain, None, given, group=4, **oracle.loss_of(trainer.args))
    change = {name: before[name] - weight for name, weight in trainable(model).items()}
    assert oracle.relative_error(change, expected) < 1e-4


def test_weights_that_change_while_a_prompts_gradient_is_pending_are_refused(llava):
    class Meddler(transformers.TrainerCallback):
        def on_substep_end(self, *args, **kwargs):
            nudge(llava[0], 2)

    with pytest.raises(RuntimeError, match="between two micro-batches"):
        make_trainer(*llava, image_rows(1)[0], extra={"callbacks": [Meddler()]}).train()


def test_graphs_outlive_a_call_until_something_else_needs_their_memory(checkpoint, tmp_path):
    with gpu_mode(triton=False) as device:
        model, processor = load(checkpoint("llama"))
        nudge(model, 1)
        policy, rows = Policy(model, processor), text_rows(2)[0]
        prompts, ids = policy.encode(rows), torch.arange(4, device=model.device)[None]
        needs = [
            lambda: model(input_ids=ids),
            policy.release,
            lambda: model.save_pretrained_merged(tmp_path / "merged", processor),
            lambda: load(checkpoint("llama")),
        ]
        for need in needs:
            fastmm.generate(model, processor, rows, max_new_tokens=12, min_new_tokens=12)
            captures = device.captures
            groups = policy.generate(prompts, max_new_tokens=12, min_new_tokens=12)
            flat(policy.logprobs(prompts, groups)).sum().backward()
            with torch.no_grad():
                model(input_ids=ids)
            assert device.captures == captures > 0 and policy.engine.scheduler.batch is not None
            need()
            assert policy.engine.scheduler.batch is None


def test_the_engine_goes_with_its_model_and_into_no_copy(checkpoint):
    model, processor = oracle.load_plain(checkpoint("llama"))
    fastmm.generate(model, processor, text_rows(1)[0], max_new_tokens=2)
    engine = weakref.ref(Policy(model, processor).engine)
    assert engine().path == "shared"
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert Policy(twin, processor).path is None
    del model
    gc.collect()
    assert engine() is None


def test_training_stores_the_settings_that_prompts_were_built_with(llava):
    policy = Policy(*llava, chat_template_kwargs={"tone": "calm"})
    prompts = policy.encode(image_rows(1)[0])
    groups = policy.generate(prompts, max_new_tokens=2)
    assert recorded_inputs(llava[1]).chat_template_kwargs is None
    policy.logprobs(prompts, groups)
    assert recorded_inputs(llava[1]).chat_template_kwargs == {"tone": "calm"}


def test_bad_input_is_named(llava):
    policy, rows = Policy(*llava), image_rows(1)[0]
    prompts = policy.encode(rows)
    (group,) = policy.generate(prompts, max_new_tokens=1)
    cases = {
        "policy.encode": (rows, [group]),
        "1 prompts and 2 groups": (prompts, [group, group]),
        r"groups\[0\] is one reply": (prompts, group),
        r"groups\[0\]\[0\] is 5": (prompts, [[5, 6]]),
        r"groups\[0\]\[1\] is 'text'": (prompts, [[[5], "text"]]),
        "token id -100": (prompts, [[[5, -100]]]),
        "stands for a medium": (prompts, [[[llava[0].config.image_token_id]]]),
        "temperature=0": (prompts, [group], 0),
    }
    for message, arguments in cases.items():
        with pytest.raises((TypeError, ValueError), match=message):
            policy.logprobs(*arguments)
    assert policy.generate([]) == policy.logprobs([], []) == []
    assert len(policy.hidden_states(prompts, [[[]]])[0][0]) == len(policy.logprobs(prompts, [[[]]])[0][0]) == 0
