import pytest
import torch
from datasets import Dataset

from support import oracle
from support.data import image_rows
from support.runs import Reward, load, make_trainer, nudge, plain_twin, trainable

ENDS = {"eos_token_id": list(range(40))}
DYNAMIC = {"dynamic_sample": True, "gradient_accumulation_steps": 6, "generation_kwargs": ENDS}


@pytest.mark.every_release
def test_the_update_is_the_plain_one_for_the_groups_that_are_kept(checkpoint):
    model, processor = load(checkpoint("llava"))
    nudge(model, 1)
    reference, _ = plain_twin(model, checkpoint("llava"))
    rows, meanings = image_rows(1, 2, 0, 3, 1, 2, 0, 1)
    reward = Reward(constant_for=(0, 2, 3, 4))
    trainer = make_trainer(
        model, processor, rows, extra={"reward_funcs": reward}, beta=0.1, max_resample_times=5, **DYNAMIC
    )
    nudge(model, 2, size=0.02)
    (policy, plain_processor), before = plain_twin(model, checkpoint("llava")), trainable(model)
    trainer.train()

    kept = [sample for sample in reward.seen if sample[0] not in reward.constant_for]
    assert len(kept) == 12 < len(reward.seen) and trainer.fastmm.policy.path == "shared"
    samples = [(oracle.encode(plain_processor, meanings[number]), ids, value) for number, ids, value in kept]
    expected = oracle.gradient(policy, reference, samples, group=4, **oracle.loss_of(trainer.args))
    change = {name: before[name] - weight for name, weight in trainable(model).items()}
    assert oracle.relative_error(change, expected) < 1e-4
    log = trainer.state.log_history[0]
    assert (log["dynamic_sample/replaced_groups"], log["dynamic_sample/groups_without_spread"]) == (2, 0)


def test_it_gives_up_after_max_resample_times(checkpoint):
    reward = Reward(constant_for=range(20))
    extra = {"reward_funcs": reward}
    trainer = make_trainer(
        *load(checkpoint("llava")), image_rows(*[0] * 20)[0], extra=extra, max_resample_times=2, **DYNAMIC
    )
    trainer.train()
    assert len({number for number, *_ in reward.seen}) == 3 * 3
    assert trainer.state.log_history[0]["dynamic_sample/groups_without_spread"] == 3


def test_a_resumed_run_equals_an_unbroken_one(checkpoint, tmp_path):
    def train(name, resume=None):
        settings = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "output_dir": str(tmp_path / name)}
        extra = {"reward_funcs": Reward(constant_for=range(0, 12, 2))}
        trainer = make_trainer(*load(checkpoint("llava")), image_rows(*[0] * 12)[0], extra=extra, **settings, **DYNAMIC)
        trainer.train(resume)
        assert trainer.state.log_history[2]["dynamic_sample/replaced_groups"]
        return trainable(trainer.model)

    torch.testing.assert_close(train("whole"), train("resumed", str(tmp_path / "whole/checkpoint-1")), rtol=0, atol=0)


def test_what_it_cannot_go_with_is_refused_by_name(checkpoint):
    rows = image_rows(0, 0, 0)[0]
    with pytest.raises(ValueError, match="scale_rewards='batch'"):
        make_trainer(*load(checkpoint("llava")), rows, scale_rewards="batch", **DYNAMIC)
    with pytest.raises(ValueError, match="Give a list or a Dataset"):
        make_trainer(*load(checkpoint("llava")), Dataset.from_list(rows).to_iterable_dataset(), **DYNAMIC).train()


@pytest.mark.parametrize(("constant", "dynamic", "notices"), [(3, False, 1), (1, False, 0), (3, True, 0)])
def test_the_diagnosis_suggests_it_when_most_groups_teach_nothing(checkpoint, said, constant, dynamic, notices):
    extra = {"reward_funcs": Reward(constant_for=[number for number in range(64) if number % 4 < constant])}
    rows = [{"prompt": "Count", "number": number} for number in range(64)]
    sizes = {"num_generations": 2, "per_device_train_batch_size": 64, "max_completion_length": 1}
    make_trainer(*load(checkpoint("llama")), rows, extra=extra, dynamic_sample=dynamic, **sizes).train()
    assert sum("dynamic_sample=True" in line for line in said) == notices
