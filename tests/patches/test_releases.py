"""The one table of edits, against the source of every release of TRL."""

import ast
import inspect
import re
from functools import reduce

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from fastmm.patches import online
from fastmm.patches.online import edits, patch
from fastmm.patches.rewriter.ast_edits import HOOKS, rewrite, triggered
from support.processes import ROOT
from support.stacks import EARLIER_PATCHES, RELEASES, package_folder

pytestmark = pytest.mark.slow


def source_of(release):
    return (package_folder("trl", release) / "trl/trainer/grpo_trainer.py").read_text(encoding="utf-8")


@pytest.mark.parametrize("release", [*RELEASES, *EARLIER_PATCHES])
def test_every_edit_fits_and_calls_its_hook_with_arguments_that_it_takes(release):
    import trl.trainer.grpo_trainer  # noqa: F401  (which loads the hooks)

    edited = rewrite(source_of(release), "GRPOTrainer", edits.EDITS)
    compile(edited, release, "exec")
    calls = [node for node in ast.walk(ast.parse(edited)) if isinstance(node, ast.Call)]
    hook_calls = [call for call in calls if re.fullmatch(rf"{HOOKS}(\.\w+)+", ast.unparse(call.func))]
    for call in hook_calls:
        hook = reduce(getattr, ast.unparse(call.func).split(".")[1:], online)
        inspect.signature(hook).bind(*call.args, **{keyword.arg or "more": None for keyword in call.keywords})

    called = {call.func.attr for call in hook_calls}
    assert called >= {"collect_rollout", "compute_rewards", "call_checked", "use_reference", "score_rollout"}
    assert called & {"generate", "generate_turn"}


def test_no_edit_is_left_that_no_release_needs():
    needed = {id(edit) for release in RELEASES for edit in triggered(source_of(release), "GRPOTrainer", edits.EDITS)}
    assert [edit.name for edit in edits.EDITS if id(edit) not in needed] == []


def test_the_table_names_no_release():
    assert not re.search(r"\d\.\d|version", inspect.getsource(edits))


def test_the_declared_bounds_are_those_of_the_tested_releases():
    declared = Requirement(re.search(r'"(trl[<>=].*?)"', (ROOT / "pyproject.toml").read_text())[1]).specifier
    minors = sorted(Version(release).release[:2] for release in RELEASES)
    (major, minor), (last_major, last_minor) = minors[0], minors[-1]
    assert len(minors) == 30 and all(release in declared for release in RELEASES)
    assert f"{major}.{minor - 1}.99" not in declared and f"{last_major}.{last_minor + 1}" not in declared
    assert (minors[0], minors[-1]) == (patch.OLDEST_TESTED, patch.NEWEST_TESTED)
