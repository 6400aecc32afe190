import inspect
import sys
from functools import wraps
from types import ModuleType

import pytest

from fastmm.cli import doctor
from fastmm.utils import patching
from fastmm.utils.patching import apply_all, patch, put, revert_all


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(patching, "_changes", {})
    monkeypatch.setattr(patching, "_is_on", True)


@pytest.fixture
def classes():
    class Base:
        def greet(self, name):
            return name

    class Child(Base):
        pass

    return Base, Child


def exclaim(self, greet, name):
    return greet(name) + "!"


def module_of(monkeypatch, name, source):
    module = ModuleType(name)
    monkeypatch.setitem(sys.modules, name, module)
    exec(source, vars(module))
    return module


def test_patches_of_an_inherited_method_stack_once_each_and_leave_it_inherited(classes):
    base, child = classes
    for _ in range(2):
        patch(child, "greet", "One.", exclaim)
        patch(child, "greet", "Two.", lambda self, greet, name: greet(name) + "?")
    assert (child().greet("a"), base().greet("a")) == ("a!?", "a")
    assert list(inspect.signature(child().greet).parameters) == ["name"]
    revert_all()
    assert "greet" not in vars(child) and not patching.is_applied(child, "greet")
    apply_all()
    assert child().greet("a") == "a!?" and patching.is_applied(child, "greet")


def test_copies_of_a_function_follow_it_whenever_they_were_made(monkeypatch):
    home = module_of(monkeypatch, "trl.home", "def one(): return 1")
    original = home.one
    early = module_of(monkeypatch, "trl.early", "from trl.home import one")
    patch(home, "one", "Why.", lambda one: one() + 1)
    late = module_of(monkeypatch, "trl.late", "from trl.home import one")
    users = module_of(monkeypatch, "script", "from trl.home import one")
    assert [module.one() for module in (home, early, late, users)] == [2] * 4
    revert_all()
    assert home.one is early.one is late.one is original and users.one() == 1


def test_patching_a_copy_leaves_the_function_at_its_home(monkeypatch):
    home = module_of(monkeypatch, "trl.home", "def one(): return 1")
    other = module_of(monkeypatch, "trl.other", "from trl.home import one")
    patch(other, "one", "Why.", lambda one: 2)
    assert (home.one(), other.one()) == (1, 2)


def test_a_later_patch_by_another_library_outlives_the_undoing(classes):
    base, _ = classes
    patch(base, "greet", "Why.", exclaim)
    ours = base.greet
    base.greet = wraps(ours)(lambda self, name: ours(self, name).upper())
    revert_all()
    assert base().greet("a") == "A"
    apply_all()
    assert base().greet("a") == "A!"


def test_put_restores_code_entries_and_absent_attributes(classes):
    base, child = classes
    table, code = {"old": 1}, base.greet.__code__
    for value in (2, 3):
        put(table, "old", "Why.", value, label="table")
        put(table, "new", "Why.", value, label="table")
        put(child, "size", "Why.", value)
        put(base.greet, "__code__", "Why.", (lambda self, name: name * 2).__code__)
    assert (table, child.size, base().greet("a")) == ({"old": 3, "new": 3}, 3, "aa")
    assert len(patching.changes()) == 4
    revert_all()
    assert table == {"old": 1} and not hasattr(child, "size") and base.greet.__code__ is code


def test_a_patch_that_is_asked_for_while_patching_is_off_waits(classes):
    base, _ = classes
    revert_all()
    patch(base, "greet", "Why.", exclaim)
    assert base().greet("a") == "a"
    apply_all()
    assert base().greet("a") == "a!"


def test_a_missing_target_is_named_once_and_fails_the_doctor_unless_it_is_optional(classes, said, monkeypatch):
    base, _ = classes
    monkeypatch.setattr(doctor.import_hook, "import_targets", list)
    patch(base, "gone", "Mends an old fault.", exclaim, optional=True)
    section = doctor._patches()
    assert not said and section.healthy and "  not needed: Mends an old fault." in section.lines

    for _ in range(2):
        patch(base, "renamed", "Mends a new fault.", exclaim)
    (warning,) = said
    assert "Base.renamed could not be patched" in warning and "Mends a new fault." in warning
    section = doctor._patches()
    assert not section.healthy and "  MISSING: Mends a new fault." in section.lines
