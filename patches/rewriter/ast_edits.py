"""A small language for editing methods. It matches syntax trees, so formatting and comments do not count."""

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

OURS = "_fastmm"  # the name under which edited code finds `seams`

Test = Callable[[ast.AST], bool]


class PatchError(RuntimeError):
    """The installed TRL cannot be patched, and has been left as it was."""


class NoMatch(LookupError):
    """An edit does not fit the source."""


def calls(name: str, *keywords: str) -> Test:
    """Somewhere in the node is a call of the function or method `name`, with these keyword arguments."""
    return lambda node: any(_is_call(inner, name, keywords) for inner in ast.walk(node))


def assigns(name: str) -> Test:
    return lambda node: name in _names(node, ast.Store)


def mentions(word: str) -> Test:
    """Somewhere in the node is an attribute, or a string, spelled `word`."""
    return lambda node: any(
        word == (inner.attr if isinstance(inner, ast.Attribute) else inner.value)
        for inner in ast.walk(node)
        if isinstance(inner, (ast.Attribute, ast.Constant))
    )


def statement(kind: type[ast.stmt], *tests: Test) -> Test:
    return lambda node: isinstance(node, kind) and all(test(node) for test in tests)


@dataclass(frozen=True)
class Prepend:
    code: str

    def apply(self, method: ast.FunctionDef) -> None:
        start = 0 if ast.get_docstring(method) is None else 1
        method.body[start:start] = _parse(self.code, method)


@dataclass(frozen=True)
class Append:
    code: str

    def apply(self, method: ast.FunctionDef) -> None:
        method.body += _parse(self.code, method)


@dataclass(frozen=True)
class ReplaceBody:
    code: str

    def apply(self, method: ast.FunctionDef) -> None:
        method.body = _parse(self.code, method)


@dataclass(frozen=True)
class Replace:
    """Replace the one outermost statement that passes `test`, or the whole block that it stands in."""

    test: Test
    code: str
    whole_block: bool = False

    def apply(self, method: ast.FunctionDef) -> None:
        block, index = _only(method, self.test)
        block[slice(None) if self.whole_block else slice(index, index + 1)] = _parse(self.code, method)


@dataclass(frozen=True)
class Before:
    test: Test
    code: str

    def apply(self, method: ast.FunctionDef) -> None:
        block, index = _only(method, self.test)
        block[index:index] = _parse(self.code, method)


@dataclass(frozen=True)
class Intercept:
    """Turn each call `function(...)` into `_fastmm.seam(self, function, ...)`."""

    function: str
    seam: str

    def apply(self, method: ast.FunctionDef) -> None:
        found = [node for node in ast.walk(method) if isinstance(node, ast.Call) and _is_call(node, self.function)]
        if not found:
            raise NoMatch(f"it does not call {self.function}")
        for call in found:
            call.args[:0] = [ast.Name("self", ast.Load()), call.func]
            call.func = ast.Attribute(ast.Name(OURS, ast.Load()), self.seam, ast.Load())


@dataclass(frozen=True)
class Edit:
    name: str
    method: str
    action: Prepend | Append | ReplaceBody | Replace | Before | Intercept


def rewrite(source: str, class_name: str, edits: Sequence[Edit]) -> str:
    """The edited methods of a class, without their decorators, as the source of a class of the same name."""
    classes = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef) and node.name == class_name]
    methods = {node.name: node for found in classes for node in found.body if isinstance(node, ast.FunctionDef)}
    edited = {name: method for name, method in methods.items() if any(edit.method == name for edit in edits)}
    with_cell = [method for method in edited.values() if _needs_class_cell(method)]
    for edit in edits:
        try:
            if edit.method not in methods:
                raise NoMatch("there is no such method")
            edit.action.apply(methods[edit.method])
        except NoMatch as reason:
            raise NoMatch(f"the edit '{edit.name}' does not fit {class_name}.{edit.method}: {reason}") from None

    for method in edited.values():
        method.decorator_list = []
        if method in with_cell and not _needs_class_cell(method):  # new code must have the old code's closure
            method.body.insert(0, ast.Expr(ast.Name("__class__", ast.Load())))
    shell = ast.parse(f"class {class_name}: pass").body[0]
    assert isinstance(shell, ast.ClassDef)
    shell.body = list(edited.values())
    return ast.unparse(ast.fix_missing_locations(shell)) + "\n"


def _parse(code: str, method: ast.FunctionDef) -> list[ast.stmt]:
    """Parse new code, which may use only the names that the method already has."""
    tree = ast.parse(code)
    known = {OURS, *_names(method), *(node.arg for node in ast.walk(method) if isinstance(node, ast.arg))}
    if missing := _names(tree) - known:
        raise NoMatch(f"it has no variable {', '.join(sorted(missing))}")
    return tree.body


def _only(method: ast.FunctionDef, test: Test) -> tuple[list[ast.stmt], int]:
    found = list(_outermost(method, test))
    if len(found) != 1:
        raise NoMatch(f"{len(found)} statements match, where one should")
    return found[0]


def _outermost(node: ast.AST, test: Test) -> Iterator[tuple[list[ast.stmt], int]]:
    for field in ("body", "orelse", "finalbody"):
        block = getattr(node, field, [])
        for index, child in enumerate(block):
            if test(child):
                yield block, index
            else:
                yield from _outermost(child, test)


def _is_call(node: ast.AST, name: str, keywords: Sequence[str] = ()) -> bool:
    if not isinstance(node, ast.Call) or name != getattr(node.func, "attr", getattr(node.func, "id", None)):
        return False
    return set(keywords) <= {keyword.arg for keyword in node.keywords}


def _names(node: ast.AST, context: type[ast.expr_context] = ast.expr_context) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name) and isinstance(inner.ctx, context)}


def _needs_class_cell(method: ast.FunctionDef) -> bool:
    return bool(_names(method) & {"super", "__class__"})
