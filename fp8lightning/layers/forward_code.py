"""Recognizing a module by the code of its forward, names aside.

A fused layer replaces that code, so it must be code that the layer has been tested against. Running both
on a small input would not do: it misses soft caps, clips and windows.
"""

import ast
import hashlib
import inspect
import sys
import textwrap
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from fp8lightning.layers.converted import plain_class

# Wrappers that transformers puts round a forward, none of which changes what it computes.
_TRANSPARENT = {
    ("transformers", "deprecate_kwarg"),
    ("transformers", "can_return_tuple"),
    ("transformers", "GradientCheckpointingLayer"),
    ("kernels", "use_kernelized_func"),
}


class ForwardCode(NamedTuple):
    """The body has `self`, `x` for the first argument, numbered locals, and modules' full names."""

    body: str
    digest: str  # of the signature and the body, and of every function that it calls by a global name
    home: str  # the name of the Python module whose globals it reads


UNTESTED = "its forward is not one that has been tested"  # for the report
_MOST_LOOKUPS = 50  # far beyond any tested code; it ends the reading of a recursive function
_UNREADABLE = ForwardCode("", "", "")
# A global that the code depends on: its namespace, its name, and its value then.
_Lookup = tuple[dict[str, Any], str, Any]
_known: dict[Any, tuple[ForwardCode, list[_Lookup]]] = {}


def code_of(module: nn.Module) -> ForwardCode:
    """It follows later patches of the class, and of the functions that its forward calls."""
    cls = plain_class(module)
    return ForwardCode(*_constant_code(cls)) if torch.compiler.is_compiling() else _code_of_class(cls)


def unwrapped(forward: Any) -> Any:
    def is_opaque(function: Any) -> bool:
        if not isinstance(function, FunctionType):
            return True
        package, maker = (
            function.__globals__.get("__name__", "").split(".")[0],
            function.__code__.co_qualname.split(".")[0],
        )
        return (package, maker) not in _TRANSPARENT

    return inspect.unwrap(forward, stop=is_opaque)


@torch.compiler.assume_constant_result
def _constant_code(cls: type[nn.Module]) -> tuple[str, str, str]:
    return _code_of_class(cls)[:]


def _code_of_class(cls: type[nn.Module]) -> ForwardCode:
    return code_of_function(cls.forward, is_method=True)


def code_of_function(function: Any, is_method: bool = False) -> ForwardCode:
    if not isinstance(function, FunctionType):
        return _UNREADABLE
    code, lookups = _known.get(function, (None, ()))
    for namespace, name, value in lookups:
        if namespace.get(name) is not value:
            code = None
    if code is None:
        lookups = []
        code = _read(unwrapped(function), lookups, is_method)
        _known[function] = code, lookups
    return code


def _read(function: Any, lookups: list[_Lookup], is_method: bool = False) -> ForwardCode:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body[0]
    except (AttributeError, OSError, SyntaxError):  # it wraps no Python function, or its source is gone
        return _UNREADABLE
    home = function.__globals__.get("__name__")
    if not isinstance(tree, ast.FunctionDef) or home not in sys.modules:
        return _UNREADABLE
    if ast.get_docstring(tree) is not None:
        del tree.body[0]
    normalizer = _Normalizer(function, lookups, ["self", "x"] if is_method else [])
    signature = ast.unparse(normalizer.visit(tree.args))
    body = "\n".join(ast.unparse(ast.fix_missing_locations(normalizer.visit(line))) for line in tree.body)
    return ForwardCode(body, hashlib.sha256(f"{signature}\n{body}".encode()).hexdigest()[:16], home)


class _Normalizer(ast.NodeTransformer):
    """Drops annotations, and replaces each name with what it stands for."""

    def __init__(self, function: FunctionType, lookups: list[_Lookup], first_names: list[str]) -> None:
        code = function.__code__
        self._function, self._lookups = function, lookups
        self._locals = {*code.co_varnames, *code.co_cellvars}
        self._names = dict(zip(code.co_varnames[: code.co_argcount], first_names, strict=False))
        # A forward's further arguments are passed by keyword, so their names count.
        self._keeps_arguments = bool(first_names)
        self._closure = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))

    def visit_arg(self, node: ast.arg) -> ast.arg:
        new = node.arg if self._keeps_arguments else f"_{len(self._names)}"
        return ast.arg(self._names.setdefault(node.arg, new))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        return ast.Pass() if node.value is None else self.visit(ast.Assign([node.target], node.value))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Name) and node.func.id not in self._locals:
            callee = _function_behind(self._resolve(node.func.id))
            if callee is not None and len(self._lookups) < _MOST_LOOKUPS:
                node.func = ast.Constant(_read(callee, self._lookups).digest)
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.Name:
        if node.id in self._locals:
            return ast.Name(self._names.setdefault(node.id, f"_{len(self._names)}"))
        value = self._resolve(node.id)
        return ast.Name(value.__name__ if isinstance(value, ModuleType) else node.id)

    def _resolve(self, name: str) -> Any:
        if name in self._closure:
            return self._closure[name].cell_contents
        namespace = self._function.__globals__
        self._lookups.append((namespace, name, namespace.get(name)))
        return namespace.get(name)


def _function_behind(callee: Any) -> FunctionType | None:
    """With the `kernels` package, transformers wraps a function that a hub kernel may replace in a module."""
    if isinstance(callee, nn.Module) and type(callee).forward.__code__.co_qualname.startswith("_create_func"):
        callee = inspect.getclosurevars(type(callee).forward).nonlocals.get("func")
    return callee if isinstance(callee, FunctionType) else None
