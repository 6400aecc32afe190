"""A small language for editing methods. It works on syntax trees, so formatting and comments do not count."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from fastmm.patches.rewriter.matchers import Matcher, is_call

HOOKS = "_fastmm"  # the global name under which edited code finds its hooks
_RESULT = "_fastmm_result"


class NoMatch(LookupError):
    """An edit does not fit the source."""


@dataclass(frozen=True)
class Delegate:
    """Code that hands a method's work to a hook, whatever the method's signature is.

    The hook gets the method's own parameters by name, and returns an object. Of that object, the method returns the
    attributes that its own `return` lists. A parameter or a result that is not named here is refused, since it may
    stand for a feature that the hook would silently lose.
    """

    call: str  # the hook, with the arguments that come before the method's own
    passes: tuple[str, ...]
    returns: tuple[str, ...]
    ignores: tuple[str, ...] = ()
    only_if: str | None = None

    def source(self, method: ast.FunctionDef) -> str:
        parameters = _parameters(method)[1:]
        results = _returned_names(method)
        for kind, names, known in (
            ("parameter", parameters, self.passes + self.ignores),
            ("result", results, self.returns),
        ):
            unknown = sorted(set(names) - set(known))
            if unknown:
                raise NoMatch(f"fastmm does not know its {kind} {', '.join(unknown)}")

        call = _parse_call(self.call)
        for name in parameters:
            if name in self.passes:
                call.keywords.append(ast.keyword(name, ast.Name(name, ast.Load())))
        returned = ", ".join(f"{_RESULT}.{name}" for name in results)
        code = f"{_RESULT} = {ast.unparse(call)}; return {returned}"
        return code if self.only_if is None else f"if {self.only_if}: {code}"


Code = str | Delegate


class Action(Protocol):
    def apply(self, method: ast.FunctionDef) -> None:
        """Change the method in place, or raise `NoMatch`."""


@dataclass(frozen=True)
class Prepend:
    code: Code

    def apply(self, method: ast.FunctionDef) -> None:
        start = 0 if ast.get_docstring(method) is None else 1
        method.body[start:start] = _parse(self.code, method)


@dataclass(frozen=True)
class Append:
    code: Code

    def apply(self, method: ast.FunctionDef) -> None:
        method.body += _parse(self.code, method)


@dataclass(frozen=True)
class ReplaceBody:
    code: Code

    def apply(self, method: ast.FunctionDef) -> None:
        method.body = _parse(self.code, method)


@dataclass(frozen=True)
class Replace:
    """Replace the one outermost statement that matches."""

    where: Matcher
    code: Code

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
        branch.orelse = _parse(self.code, method)


@dataclass(frozen=True)
class Before:
    """Insert code before the one outermost statement that matches."""

    where: Matcher
    code: Code

    def apply(self, method: ast.FunctionDef) -> None:
        block, index = _find_one(method, self.where)
        block[index:index] = _parse(self.code, method)


@dataclass(frozen=True)
class Intercept:
    """Send each call of `function` through a hook: with `call="hook(a)"`, `function(b)` is `hook(a, function, b)`."""

    function: str
    call: str

    def apply(self, method: ast.FunctionDef) -> None:
        found = [node for node in ast.walk(method) if isinstance(node, ast.Call) and is_call(node, self.function)]
        if not found:
            raise NoMatch(f"it does not call {self.function}")
        for call in found:
            hook = _parse_call(self.call)
            call.args = [*hook.args, call.func, *call.args]
            call.func = hook.func


@dataclass(frozen=True)
class Forbid:
    """Change nothing, but refuse the method if the earlier edits have left a node that matches."""

    what: Matcher

    def apply(self, method: ast.FunctionDef) -> None:
        for node in ast.walk(method):
            if self.what(node):
                raise NoMatch(f"it still has `{ast.unparse(node)[:100]}`")


@dataclass(frozen=True)
class Edit:
    """One named change to one method.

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


def rewrite(source: str, class_name: str, edits: Sequence[Edit]) -> str:
    """The edited methods of a class, without their decorators, as the source of a class of the same name."""
    edits = triggered(source, class_name, edits)
    edited_names = {edit.method for edit in edits}
    methods = {}
    for node in _find_class(source, class_name).body:
        if isinstance(node, ast.FunctionDef) and node.name in edited_names:
            methods[node.name] = node
    had_class_cell = {name: _needs_class_cell(method) for name, method in methods.items()}

    for edit in edits:
        try:
            if edit.method not in methods:
                raise NoMatch("there is no such method")
            edit.action.apply(methods[edit.method])
        except NoMatch as reason:
            raise NoMatch(f"the edit '{edit.name}' does not fit {class_name}.{edit.method}: {reason}") from None

    for name, method in methods.items():
        method.decorator_list = []
        if had_class_cell[name] and not _needs_class_cell(method):  # new code must have the old code's closure
            method.body.insert(0, ast.Expr(ast.Name("__class__", ast.Load())))
    shell = _find_class(f"class {class_name}: pass", class_name)
    shell.body = list(methods.values())
    return ast.unparse(ast.fix_missing_locations(shell)) + "\n"


def _find_class(source: str, name: str) -> ast.ClassDef:
    for node in ast.parse(source).body:
        if isinstance(node, ast.ClassDef) and node.name == name:
            return node
    raise NoMatch(f"there is no class {name}")


def _parse(code: Code, method: ast.FunctionDef) -> list[ast.stmt]:
    """Parse new code, which may use only the names that the method already has."""
    tree = ast.parse(code if isinstance(code, str) else code.source(method))
    missing = _names(tree) - {HOOKS, _RESULT, *_names(method), *_parameters(method)}
    if missing:
        raise NoMatch(f"it has no variable {', '.join(sorted(missing))}")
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
    if not isinstance(last, ast.Return) or not isinstance(last.value, ast.Tuple):
        raise NoMatch("it does not end by returning a tuple")
    return [ast.unparse(value) for value in last.value.elts]


def _names(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def _needs_class_cell(method: ast.FunctionDef) -> bool:
    return bool(_names(method) & {"super", "__class__"})
