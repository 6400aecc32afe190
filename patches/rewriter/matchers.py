"""Predicates on syntax trees, which say where an edit goes and whether it is needed."""

import ast
from collections.abc import Callable

Matcher = Callable[[ast.AST], bool]


def anywhere(matcher: Matcher) -> Matcher:
    """Matches a node that is, or holds, a match of `matcher`."""
    return lambda node: any(matcher(inner) for inner in ast.walk(node))


def call_of(*names: str) -> Matcher:
    """The node is a call of a function or a method that has one of these names."""

    def is_call(node: ast.AST) -> bool:
        return isinstance(node, ast.Call) and getattr(node.func, "attr", getattr(node.func, "id", None)) in names

    return is_call


def call_with(*keywords: str) -> Matcher:
    """The node is a call that passes these keyword arguments."""
    return lambda node: isinstance(node, ast.Call) and {given.arg for given in node.keywords}.issuperset(keywords)


def calls(name: str, *keywords: str) -> Matcher:
    """The node holds a call of the function or method `name`, with these keyword arguments."""
    return anywhere(statement(ast.Call, call_of(name), call_with(*keywords)))


def assigns(name: str) -> Matcher:
    """The node assigns to the variable `name`."""
    return anywhere(lambda node: isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store))


def reads(*names: str) -> Matcher:
    """The node uses the value of a variable that has one of these names."""
    return anywhere(lambda node: isinstance(node, ast.Name) and node.id in names and isinstance(node.ctx, ast.Load))


def takes(name: str) -> Matcher:
    """The node holds a parameter called `name`."""
    return anywhere(lambda node: isinstance(node, ast.arg) and node.arg == name)


def mentions(word: str) -> Matcher:
    """The node holds an attribute, or a string, that is spelled `word`."""

    def is_word(node: ast.AST) -> bool:
        if isinstance(node, ast.Attribute):
            return node.attr == word
        return isinstance(node, ast.Constant) and node.value == word

    return anywhere(is_word)


def statement(kind: type[ast.AST], *matchers: Matcher) -> Matcher:
    """The node is of this kind, and all of `matchers` match it."""
    return lambda node: isinstance(node, kind) and all(matcher(node) for matcher in matchers)


def method(name: str, *matchers: Matcher) -> Matcher:
    """The node is a class with a method called `name`, and all of `matchers` match that method."""
    matches = statement(ast.FunctionDef, *matchers)

    def has_method(owner: ast.AST) -> bool:
        return any(getattr(node, "name", None) == name and matches(node) for node in ast.iter_child_nodes(owner))

    return has_method


def not_(matcher: Matcher) -> Matcher:
    return lambda node: not matcher(node)
