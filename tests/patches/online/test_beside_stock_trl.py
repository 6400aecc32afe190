"""Four steps beside unpatched TRL, which runs in its own process, on the same completions."""

import json

import pytest
import torch
from filelock import FileLock

from support import oracle
from support.processes import python
from support.scenarios import FAMILIES, SCENARIOS, run

pytestmark = pytest.mark.slow

TIMES = ("time", "second")
IN_TRLS_ORDER = ("bnpo", "entropy quantile and bonus", "experts")


@pytest.fixture(scope="module")
def folders(checkpoint):
    return {family: checkpoint(family) for family in FAMILIES}


@pytest.fixture(scope="module")
def stock(folders, common_folder):
    path = common_folder / "stock.pt"
    with FileLock(f"{path}.lock"):
        if not path.exists():
            python("-m", "support.scenarios", json.dumps(folders), path)
    return torch.load(path)


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_weights_and_the_logs_are_trls(folders, stock, said, name):
    trainer, found = run(folders, **SCENARIOS[name])
    assert trainer.fastmm.policy.path == "shared"
    assert not any("TRL's own code" in line for line in said)
    assert oracle.relative_error(found["change"], stock[name]["change"]) < 1e-4
    # These are means of each micro-batch's own mean, so they move a little when rows are regrouped.
    regrouped = () if name in IN_TRLS_ORDER else ("kl", "entropy", "clip_ratio", "sampling/")
    for ours, theirs in zip(found["logs"], stock[name]["logs"], strict=True):
        kept = {key: value for key, value in theirs.items() if not any(word in key for word in (*TIMES, *regrouped))}
        assert {key: ours[key] for key in kept} == pytest.approx(kept, rel=1e-3, abs=1e-5, nan_ok=True)
