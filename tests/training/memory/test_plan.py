"""The memory plan, beside a count of the allocations of whole runs at published widths."""

from dataclasses import replace

import pytest
import torch

from fastmm import FastModel
from fastmm.models.loading.source import Location, ModelSource
from fastmm.preflight.memory import USABLE_SHARE
from fastmm.training.memory.shapes import ModelSize
from support.allocations import hollow_gpu
from support.shapes import GEMMA3_4B, QWEN3_5_2B, QWEN3_VL_2B, QWEN3_VL_8B, with_layers
from support.sized_runs import A40_REPORT, PLAN_TOLERANCE, Run, counted, planned, rows_of

# With four layers the weights are small, so that they cannot hide an error in the rest.
SMALL, HYBRID, WIDE = (with_layers(shape, 4) for shape in (QWEN3_VL_2B, QWEN3_5_2B, QWEN3_VL_8B))
WINDOWED = with_layers(GEMMA3_4B, 6)
KL, FULL = {"beta": 0.1}, {"loading": {"full_finetuning": True}, "trains_encoder": True, "pictures": 1}
QUICK = [
    Run(SMALL, 15e9, 1024, 1024, dtype=torch.float16, settings=KL),
    Run(SMALL, 4e9, 30_000, 256, batch=2, settings=KL),  # with its keys on the host
]
OTHERS = [
    Run(SMALL, 15e9, 600, 256, pictures=2, group=8, prompts=4, batch=8, settings=KL),
    Run(SMALL, 15e9, 4200, 256, pictures=16, batch=1, trains_encoder=True, dtype=torch.float16),
    Run(SMALL, 24e9, 1000, 500, settings=KL, **FULL),
    Run(SMALL, 9e9, 1000, 500, settings=KL, **FULL),  # with no room for fp32
    Run(SMALL, 24e9, 1000, 500, method="SFT", dtype=torch.float16, **FULL),
    Run(SMALL, 24e9, 2100, 400, pictures=8, method="SFT", trains_encoder=True),
    Run(SMALL, 24e9, 300, 12_000, pictures=1, method="SFT", group=2, batch=2),
    Run(SMALL, 24e9, 300, 200, pictures=1, method="SFT", group=16, batch=16),
    Run(SMALL, 24e9, 300, 200, method="SFT", group=16, batch=8),
    Run(SMALL, 24e9, 300, 24_000, method="SFT", group=2, batch=2),
    Run(SMALL, 24e9, 3000, 2000, method="DPO", group=2, batch=2),
    Run(with_layers(QWEN3_VL_2B, 28), 24e9, 64, 8000, group=2, batch=2, steps=1),  # a leak in each layer would show
    Run(WINDOWED, 15e9, 600, 512, pictures=1, dtype=torch.float16),
    Run(WINDOWED, 15e9, 12_000, 512, pictures=4, trains_encoder=True, dtype=torch.float16, settings=KL),
    Run(WINDOWED, 15e9, 500, 16_000, group=2, batch=1, steps=1),
    Run(HYBRID, 48e9, 2048, 1024),
    Run(WIDE, 6e9, 500, 9000, group=8, prompts=2, steps=1),  # whose rows are swapped out
]
REQUIRED = [*rows_of(49_152, 24).values(), *rows_of(16_384, 15, torch.float16).values(), A40_REPORT]
GOAL = rows_of(65_536, 24).values()


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("hollow")
    return lambda run: root / run.shape.name


def assert_near_the_plan(run, folder):
    """Return the counted peaks."""
    peaks, expected = counted(run, folder), planned(run, folder)
    print(run, {name: f"{size / 1e9:.2f} counted, {expected[name] / 1e9:.2f} planned" for name, size in peaks.items()})
    assert expected["host"] == pytest.approx(peaks.pop("host"), rel=PLAN_TOLERANCE, abs=1e9)
    assert peaks and {name: expected[name] for name in peaks} == pytest.approx(peaks, rel=PLAN_TOLERANCE)
    return peaks


@pytest.mark.parametrize("run", [*QUICK, *(pytest.param(run, marks=pytest.mark.release) for run in OTHERS)], ids=str)
def test_the_plan_is_near_the_counted_peak_of_each_phase(folder_of, run):
    assert_near_the_plan(run, folder_of(run))


@pytest.mark.release
@pytest.mark.parametrize("run", [*REQUIRED, *GOAL], ids=str)
def test_long_rows_fit_their_cards_by_a_count_at_the_real_shapes(folder_of, run):
    peaks = assert_near_the_plan(replace(run, steps=1), folder_of(run))
    assert max(peaks.values()) < USABLE_SHARE * run.card


def test_long_rows_fit_their_cards_by_the_plan(folder_of):
    for run in (*REQUIRED, *GOAL):
        phases = planned(run, folder_of(run))
        del phases["host"]
        assert max(phases.values()) < USABLE_SHARE * run.card, run


def test_the_counts_are_those_of_the_loaded_model(checkpoint):
    size = ModelSize.of(ModelSource.find(Location(str(checkpoint("llava")), {}), False))
    model, _ = FastModel.from_pretrained(checkpoint("llava"), load_in_16bit=True)
    assert size.quantisable + size.others == model.num_parameters()
    model = FastModel.get_peft_model(model, r=3, finetune_vision_layers=False)
    assert 3 * size.lora_widths == sum(weight.numel() for weight in model.parameters() if weight.requires_grad)


def test_the_count_sees_what_autograd_keeps_and_frees():
    with hollow_gpu(1e12) as counter:
        x = torch.ones(1000, 250_000, requires_grad=True)  # 1 GB
        loss = x.exp().sin().sum()
        assert counter.now["device"] == pytest.approx(2e9, rel=0.001)  # and the exponential, which both keep
        assert counter.peak["device"] == pytest.approx(3e9, rel=0.001)
        del loss
        assert counter.now["device"] == pytest.approx(1e9, rel=0.001)
