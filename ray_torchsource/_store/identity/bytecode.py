"""Two digests of a function's code, neither of which sees comments, docstrings, lines or file names.

That of the bytecode is always there, but holds for one version of Python. That of the source holds for
all, but the file may be missing or edited, so it is used only if it compiles to the running bytecode.
Defaults, decorators and the function's name are not in its code object, and so in neither digest.
"""

import __future__

import ast
import bisect
import dis
import functools
import inspect
import linecache
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import Any

from ray_torchsource._core.code import JUMPS
from ray_torchsource._store.identity.digests import hashed

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

# These depend on the layout of lines, or on whether a called name was imported in the same file.
_PADDING = ("NOP", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN")
_CLASS_LABELS = ("__doc__", "__qualname__", "__firstlineno__")
_FLAGS = (
    inspect.CO_VARARGS
    | inspect.CO_VARKEYWORDS
    | inspect.CO_GENERATOR
    | inspect.CO_COROUTINE
    | inspect.CO_ASYNC_GENERATOR
)
_WITH_NAMES = frozenset(dis.hasname + dis.haslocal + dis.hasfree)
_IDLE_FIELDS = ("annotation", "returns", "type_comment", "type_params", "kind", "ctx")


@functools.lru_cache(maxsize=4096)
def bytecode_digest(code: CodeType) -> str:
    """The digest of a code object's instructions, signature and exception handlers."""
    instructions = _instructions(code)
    offsets = [instruction.offset for instruction in instructions]
    position = functools.partial(bisect.bisect_left, offsets)
    steps = []
    for instruction in instructions:
        argument: Any = instruction.arg
        if instruction.opcode in dis.hasconst:
            argument = _constant(code.co_consts[argument])
        elif instruction.opcode in JUMPS:
            argument = position(instruction.argval)
        elif instruction.opcode in _WITH_NAMES:
            argument = instruction.argval
        steps.append((instruction.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument))
    handlers = [
        (position(entry.start), position(entry.end), position(entry.target), entry.depth)
        for entry in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    ]
    counts = (code.co_posonlyargcount, code.co_argcount, code.co_kwonlyargcount)
    signature = (counts, tuple(inspect.getargs(code)), code.co_flags & _FLAGS)
    return hashed(sys.implementation.cache_tag, signature, steps, handlers)


def source_digest(code: CodeType) -> str | None:
    """The digest of a function's syntax tree, or None if no source compiles to this code."""
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename))
    flags = code.co_flags & __future__.annotations.compiler_flag
    candidates = _functions_in(source, flags).get(code.co_name, [])
    nearest_first = sorted(candidates, key=lambda pair: abs(pair[0].co_firstlineno - code.co_firstlineno))
    for compiled, node in nearest_first:
        if bytecode_digest(compiled) == bytecode_digest(code):
            return _tree_digest(node)
    return None


def _instructions(code: CodeType) -> list[dis.Instruction]:
    kept: list[dis.Instruction] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname == "STORE_NAME" and instruction.argval in _CLASS_LABELS:
            kept.pop()  # The docstring, place or line of a class that the function defines.
        elif instruction.opname not in _PADDING:
            kept.append(instruction)
    return kept


def _constant(value: Any) -> Any:
    if type(value) is CodeType:
        return ("code", bytecode_digest(value))
    if type(value) is tuple:
        return ("tuple", [_constant(item) for item in value])
    if type(value) is frozenset:  # Its order depends on the hash seed.
        return ("set", sorted(ascii(_constant(item)) for item in value))
    return ascii(value)


@functools.lru_cache(maxsize=32)
def _functions_in(source: str, flags: int) -> dict[str, list[tuple[CodeType, _Function]]]:
    """Each function in a file, compiled and as a tree, by name."""
    try:
        with warnings.catch_warnings(action="ignore"):  # The user saw them when the file was imported.
            tree = ast.parse(source)
            module = compile(tree, "<source>", "exec", flags=flags, dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return {}
    nodes = {_span(node): node for node in ast.walk(tree) if isinstance(node, _Function)}
    functions = defaultdict(list)
    for code, span in _inner_codes(module):
        if span in nodes and code.co_name == getattr(nodes[span], "name", "<lambda>"):
            functions[code.co_name].append((code, nodes[span]))
    return functions


def _inner_codes(code: CodeType) -> Iterator[tuple[CodeType, tuple[Any, ...]]]:
    """Each code object with its lines and columns, which only the instruction that loads it has."""
    if not any(type(constant) is CodeType for constant in code.co_consts):
        return
    for instruction in dis.get_instructions(code):
        if type(instruction.argval) is CodeType:
            yield instruction.argval, _span(instruction.positions)
            yield from _inner_codes(instruction.argval)


def _span(place: Any) -> tuple[Any, ...]:
    return place.lineno, place.col_offset, place.end_lineno, place.end_col_offset


@functools.lru_cache(maxsize=4096)
def _tree_digest(node: _Function) -> str:
    signature = {name: value for name, value in ast.iter_fields(node.args) if "defaults" not in name}
    is_async = isinstance(node, ast.AsyncFunctionDef)
    body = [ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body
    return hashed(is_async, _fields(signature), _normal(body))


def _normal(node: Any) -> Any:
    """A syntax tree as plain values, without what differs between versions of Python."""
    if isinstance(node, list):
        return [_normal(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):  # Python 3.12 leaves empty pieces in some f-strings.
        return ("f", [_normal(piece) for piece in node.values if getattr(piece, "value", None) != ""])
    if isinstance(node, ast.AnnAssign) and node.value is not None:
        return _normal(ast.Assign([node.target], node.value))
    if isinstance(node, ast.AST):
        return (type(node).__name__, _fields(dict(ast.iter_fields(node))))
    return node


def _fields(fields: dict[str, Any]) -> list[Any]:
    # A field that a later version adds is empty in code that an earlier one can run.
    names = [name for name in sorted(fields) if name not in _IDLE_FIELDS and fields[name] not in (None, [])]
    return [(name, _normal(fields[name])) for name in names]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
