"""A small language for editing methods. It works on syntax trees, so formatting and comments do not count."""

import ast
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from fastmm.patches.rewriter.matchers import Matcher, assigns, reads

HOOKS = "_fastmm"  # the global name under which edited code finds its hooks
_RESULT = "_fastmm_result"


class NoMatch(LookupError):
    """An edit does not fit the source."""


@dataclass(frozen=True)
class Delegate:
    """Code that hands a method's work to a hook, and returns the hook's results.

    The hook gets the method's parameters by name, and returns an object with an attribute for each variable that the
    method returns. An unknown parameter or result is refused if the replaced code uses it, since it may stand for a
    feature that the hook would silently lose.
    """

    call: str  # the hook, with the arguments that come before the method's own
    passes: tuple[str, ...]
    returns: tuple[str, ...]
    ignores: tuple[str, ...] = ()

    def source(self, method: ast.FunctionDef, replaced: list[ast.stmt]) -> str:
        old_code = ast.Module(replaced, [])
        call = _parse_call(self.call)
        for name in _parameters(method)[1:]:
            if name in self.passes:
                call.keywords.append(ast.keyword(name, ast.Name(name, ast.Load())))
            elif name not in self.ignores and reads(name)(old_code):
                raise NoMatch(f"it does not know the parameter {name}")

        results = []
        for name in _returned_names(method):
            if name in self.returns:
                results.append(f"{_RESULT}.{name}")
            elif _values_assigned(old_code, name) == {"None"}:
                results.append("None")
            else:
                raise NoMatch(f"it does not know the result {name}")
        return f"{_RESULT} = {ast.unparse(call)}; return {', '.join(results)}"


Code = str | Delegate


class Action(Protocol):
    def apply(self, method: ast.FunctionDef) -> None:
        """Change the method in place, or raise `NoMatch`."""


@dataclass(frozen=True)
class Prepend:
    code: str

    def apply(self, method: ast.FunctionDef) -> None:
        start = 0 if ast.get_docstring(method) is None else 1
        method.body[start:start] = _parse(self.code, method)


@dataclass(frozen=True)
class ReplaceBody:
    code: Code

    def apply(self, method: ast.FunctionDef) -> None:
        method.body = _parse(self.code, method, method.body)


@dataclass(frozen=True)
class Replace:
    """Replace the one outermost statement that matches."""

    where: Matcher
    code: str

    def apply(self, method: ast.FunctionDef) -> None:
        block, index = _find_one(method, self.where)
        block[index : index + 1] = _parse(self.code, method)


@dataclass(frozen=True)
class ReplaceElse:
    """Keep the first branch of the one outermost `if` that matches, and replace all its other branches."""

    where: Matcher
    code: Code

    def apply(self, method: ast.FunctionDef) -> None:
        block, index = _find_one(method, self.where)
        branch = block[index]
        assert isinstance(branch, ast.If)
        branch.orelse = _parse(self.code, method, branch.orelse)


@dataclass(frozen=True)
class Before:
    """Insert code before the one outermost statement that matches."""

    where: Matcher
    code: str

    def apply(self, method: ast.FunctionDef) -> None:
        block, index = _find_one(method, self.where)
        block[index:index] = _parse(self.code, method)


@dataclass(frozen=True)
class After:
    """Insert code after the one outermost statement that matches."""

    where: Matcher
    code: str

    def apply(self, method: ast.FunctionDef) -> None:
        block, index = _find_one(method, self.where)
        block[index + 1 : index + 1] = _parse(self.code, method)


@dataclass(frozen=True)
class Intercept:
    """Send each call that matches through a hook: with `hook="hook(a)"`, `f(b)` becomes `hook(a, f, b)`."""

    where: Matcher
    hook: str
    within: Matcher | None = None  # only in the one outermost statement that matches this

    def apply(self, method: ast.FunctionDef) -> None:
        scope: ast.AST = method
        if self.within is not None:
            block, index = _find_one(method, self.within)
            scope = block[index]
        found = [node for node in ast.walk(scope) if isinstance(node, ast.Call) and self.where(node)]
        if not found:
            raise NoMatch("the call that it looks for is not there")
        _parse(self.hook, method)  # which checks its variables
        for call in found:
            hook = _parse_call(self.hook)
            call.args = [*hook.args, call.func, *call.args]
            call.func = hook.func


@dataclass(frozen=True)
class Edit:
    """One change to one method. Its name is an imperative, which `fastmm doctor` and a refusal both show.

    An edit may be conditional, but is never optional: if `when` matches the unedited class, the edit must fit.
    """

    name: str
    method: str
    action: Action
    when: Matcher | None = None


def triggered(source: str, class_name: str, edits: Sequence[Edit]) -> list[Edit]:
    """The edits that this source needs."""
    owner = _find_class(source, class_name)
    return [edit for edit in edits if edit.when is None or edit.when(owner)]


def rewrite(source: str, class_name: str, edits: Sequence[Edit], only_if: str | None = None) -> str:
    """Return the source of a class that holds just the edited methods, each with its edits as its docstring.

    With `only_if`, each method runs its own code unless that expression is true.
    """
    edits = triggered(source, class_name, edits)
    edited_names = {edit.method for edit in edits}
    methods = {}
    for node in _find_class(source, class_name).body:
        if isinstance(node, ast.FunctionDef) and node.name in edited_names:
            methods[node.name] = node
    had_class_cell = {name: _needs_class_cell(method) for name, method in methods.items()}
    own_bodies = {name: copy.deepcopy(method.body) for name, method in methods.items() if only_if}

    for edit in edits:
        try:
            if edit.method not in methods:
                raise NoMatch("there is no such method")
            edit.action.apply(methods[edit.method])
        except NoMatch as reason:
            raise NoMatch(f"it could not {edit.name} in {class_name}.{edit.method}, since {reason}") from None

    for name, method in methods.items():
        method.decorator_list = []
        if only_if:
            method.body = [ast.If(ast.parse(only_if, mode="eval").body, method.body, own_bodies[name])]
        if had_class_cell[name] and not _needs_class_cell(method):  # new code must have the old code's closure
            method.body.insert(0, ast.Expr(ast.Name("__class__", ast.Load())))
        summary = "; ".join(edit.name for edit in edits if edit.method == name)
        method.body.insert(0, ast.Expr(ast.Constant(f"{summary[0].upper()}{summary[1:]}.")))
    shell = _find_class(f"class {class_name}: pass", class_name)
    shell.body = list(methods.values())
    return ast.unparse(ast.fix_missing_locations(shell)) + "\n"


def _find_class(source: str, name: str) -> ast.ClassDef:
    for node in ast.parse(source).body:
        if isinstance(node, ast.ClassDef) and node.name == name:
            return node
    raise NoMatch(f"there is no class {name}")


def _parse(code: Code, method: ast.FunctionDef, replaced: Sequence[ast.stmt] = ()) -> list[ast.stmt]:
    """Parse new code, which may read only the variables that the method already has."""
    tree = ast.parse(code if isinstance(code, str) else code.source(method, list(replaced)))
    new_names = _names(tree) - {HOOKS, _RESULT, *_names(method), *_parameters(method)}
    missing = sorted(name for name in new_names if reads(name)(tree))
    if missing:
        raise NoMatch(f"there is no variable {', '.join(missing)}")
    return tree.body


def _parse_call(code: str) -> ast.Call:
    call = ast.parse(code, mode="eval").body
    assert isinstance(call, ast.Call)
    return call


def _find_one(method: ast.FunctionDef, where: Matcher) -> tuple[list[ast.stmt], int]:
    """The block that holds the one outermost match, and the match's place in it."""
    found = list(_outermost(method, where))
    if len(found) != 1:
        raise NoMatch(f"{len(found)} statements match, where one should")
    return found[0]


def _outermost(node: ast.AST, where: Matcher) -> Iterator[tuple[list[ast.stmt], int]]:
    for field in ("body", "orelse", "finalbody"):
        block = getattr(node, field, [])
        for index, child in enumerate(block):
            if where(child):
                yield block, index
            else:
                yield from _outermost(child, where)


def _parameters(method: ast.FunctionDef) -> list[str]:
    return [node.arg for node in ast.walk(method.args) if isinstance(node, ast.arg)]


def _returned_names(method: ast.FunctionDef) -> list[str]:
    """The variables that the method's last statement returns."""
    last = method.body[-1]
    if not isinstance(last, ast.Return) or last.value is None:
        raise NoMatch("the method does not end by returning its results")
    return list(map(ast.unparse, last.value.elts if isinstance(last.value, ast.Tuple) else [last.value]))


def _values_assigned(code: ast.AST, name: str) -> set[str]:
    """The source of each value that the code assigns to the variable."""
    assignments = (node for node in ast.walk(code) if isinstance(node, ast.Assign))
    return {ast.unparse(node.value) for node in assignments if assigns(name)(node)}


def _names(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def _needs_class_cell(method: ast.FunctionDef) -> bool:
    return bool(_names(method) & {"super", "__class__"})
