"""The tables of edits, against the source of every release of TRL."""

import ast
import inspect
import re
from functools import reduce
from importlib import import_module
from itertools import product

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from fastmm.patches.offline import edits as offline
from fastmm.patches.online import edits as online
from fastmm.patches.rewriter.ast_edits import HOOKS, NoMatch, rewrite, triggered
from fastmm.patches.trainer import edits, tables
from support.processes import ROOT
from support.stacks import EARLIER_PATCHES, RELEASES, package_folder

pytestmark = pytest.mark.slow


# Each table, the first release that it fits, and hooks that the edited code must call.
SAMPLING = {"collect_rollout", "make_rollout", "split_into_microbatches"}
REWARDS = {*SAMPLING, "compute_rewards", "call_checked", "use_reference", "score_rollout"}
TABLES = [
    (online.GRPO, "0.20", REWARDS),
    (online.RLOO, "0.22", {*REWARDS, "score_as_sampled", "on_policy"}),  # but before 0.24 nothing can carry the samples
    (online.DISTILLATION, "1.10", SAMPLING),
    (offline.SFT, "1.15", {"forward"}),
    (offline.DPO, "1.15", {"forward", "use_reference"}),
    (offline.KTO, "1.15", {"forward", "use_reference"}),
]


def module_of(table):
    return f"{table.trainer.removesuffix('Trainer').lower()}_trainer"


def source_of(release, table):
    file = package_folder("trl", release) / f"trl/trainer/{module_of(table)}.py"
    return file.read_text(encoding="utf-8") if file.exists() else ""


@pytest.mark.parametrize("release", [*RELEASES, *EARLIER_PATCHES])
def test_every_edit_fits_and_calls_its_hook_with_arguments_that_it_takes(release):
    for table, first, needed in TABLES:
        if Version(release) < Version(first):
            with pytest.raises(NoMatch):
                rewrite(source_of(release, table), table.trainer, table.edits)
            continue
        edited = rewrite(source_of(release, table), table.trainer, table.edits)
        compile(edited, release, "exec")
        hooks = getattr(import_module(f"trl.trainer.{module_of(table)}"), HOOKS)
        calls = [node for node in ast.walk(ast.parse(edited)) if isinstance(node, ast.Call)]
        hook_calls = [call for call in calls if re.fullmatch(rf"{HOOKS}(\.\w+)+", ast.unparse(call.func))]
        for call in hook_calls:
            hook = reduce(getattr, ast.unparse(call.func).split(".")[1:], hooks)
            inspect.signature(hook).bind(*call.args, **{keyword.arg or "more": None for keyword in call.keywords})

        called = set(re.findall(rf"{HOOKS}\.\w+\.(\w+)", edited))
        assert called >= needed and (called & {"generate", "generate_turn"} or "forward" in needed), table.trainer


def test_no_edit_is_left_that_no_release_needs():
    unused = {id(edit): edit.name for table, *_ in TABLES for edit in table.edits}
    for (table, first, _), release in product(TABLES, reversed(RELEASES)):
        if Version(release) >= Version(first) and any(id(edit) in unused for edit in table.edits):
            for edit in triggered(
                source_of(release, table), table.trainer, [e for e in table.edits if id(e) in unused]
            ):
                del unused[id(edit)]
    assert not unused


def test_no_table_names_a_release():
    assert not any(re.search(r"\d\.\d|version", inspect.getsource(module)) for module in (edits, online, offline))


def test_the_declared_bounds_are_those_of_the_tested_releases():
    declared = Requirement(re.search(r'"(trl[<>=].*?)"', (ROOT / "pyproject.toml").read_text())[1]).specifier
    minors = sorted(Version(release).release[:2] for release in RELEASES)
    (major, minor), (last_major, last_minor) = minors[0], minors[-1]
    assert len(minors) == 30 and all(release in declared for release in RELEASES)
    assert f"{major}.{minor - 1}.99" not in declared and f"{last_major}.{last_minor + 1}" not in declared
    assert (minors[0], minors[-1]) == (tables.OLDEST_TESTED, tables.NEWEST_TESTED)
