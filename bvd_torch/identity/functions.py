"""Reading functions: whether one is the user's own, what its bytecode is, and which outside values it reads."""

from __future__ import annotations

import dis
import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
import sysconfig
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, Literal

# Researchers install their own projects with ``pip install -e`` too, so an editable install counts as the user's
# code unless it is one of these.
_FRAMEWORKS = frozenset(
    (
        *("bvd_torch", "torch", "torchvision", "torchaudio", "torchmetrics", "numpy", "scipy", "pandas", "sklearn"),
        *("lightning", "lightning_fabric", "pytorch_lightning", "transformers", "accelerate", "timm"),
        *("xgboost", "lightgbm", "catboost", "dask", "distributed", "tqdm", "wandb"),
    )
)
_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME"}
_CLOSURE_LOADS = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_CONSTANT_LOADS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}
# The body of a class stores these constants, which a comment or a docstring changes.
_NOTES_ON_A_CLASS = ("__doc__", "__firstlineno__", "__static_attributes__")
# The methods by which a function adds to a log without reading it.
COLLECTING = {"append", "appendleft", "extend", "add", "write", "writelines", "flush"}

Instructions = list[dis.Instruction]


@dataclass(frozen=True)
class Access:
    """One step of an expression: the attribute ``.key``, the item ``[key]``, or ``.get(key)``."""

    kind: Literal["attribute", "item", "get"]
    key: Any


@dataclass(frozen=True)
class Read:
    """A variable from outside a function, and what is taken from it."""

    name: str
    is_global: bool
    accesses: tuple[Access, ...]


def is_user_code(code: FunctionType | type | ModuleType) -> bool:
    """Tell whether a function, class or module was defined in a script, a notebook or a project of the user's."""
    if isinstance(code, FunctionType):
        return not is_library_file(code.__code__.co_filename)
    module = code if isinstance(code, ModuleType) else sys.modules.get(code.__module__)
    if module is None or module.__name__ == "__main__":
        return True
    if file := vars(module).get("__file__"):
        return not is_library_file(file)
    if (package := module.__name__.partition(".")[0]) in sys.stdlib_module_names:
        return False
    if package != module.__name__ and package in sys.modules:  # such as a part of an extension module
        return is_user_code(sys.modules[package])
    # A namespace package has folders. A module with neither file nor folder was made at run time.
    return not any(is_library_file(f"{folder}/__init__.py") for folder in vars(module).get("__path__", ()))


def is_user_package(name: str) -> bool:
    """Tell whether a top-level package or module is the user's, without importing it."""
    if isinstance(module := sys.modules.get(name), ModuleType):
        return is_user_code(module)
    spec = None if name in sys.stdlib_module_names else importlib.util.find_spec(name)
    if spec is None:
        return False
    files = [spec.origin] if spec.origin else [f"{path}/__init__.py" for path in spec.submodule_search_locations or ()]
    return not any(map(is_library_file, files))


@lru_cache(maxsize=4096)
def is_library_file(file: str) -> bool:
    """Tell whether a source file is Python's own, or was put in place by an installer, into whichever folder."""
    if file.startswith("<"):
        return file.startswith("<frozen")
    path = Path(file)
    if not {"site-packages", "dist-packages"}.isdisjoint(path.parts):
        return True
    if path.is_relative_to(sysconfig.get_path("stdlib")):
        return True
    if any(folder.name in _FRAMEWORKS and _is_top_level_package(folder) for folder in path.parents):
        return True
    return any(part.name in _installed_in(part.parent) for part in (path, *path.parents))


def _is_top_level_package(folder: Path) -> bool:
    return (folder / "__init__.py").exists() and not (folder.parent / "__init__.py").exists()


@lru_cache(maxsize=1024)
def _installed_in(folder: Path) -> frozenset[str]:
    """List the packages and modules that installers have recorded in a folder, as ``pip install --target`` does."""
    records = (record.read_text(encoding="utf-8") for record in folder.glob("*.dist-info/RECORD"))
    return frozenset(line.split(",")[0].split("/")[0] for record in records for line in record.splitlines())


def _instructions(code: CodeType) -> Instructions:
    steps: Instructions = []
    for step in dis.get_instructions(code):
        if step.opname == "STORE_NAME" and step.argval in _NOTES_ON_A_CLASS:
            steps.pop()
        elif step.opname not in ("NOP", "EXTENDED_ARG"):
            steps.append(step)
    return steps


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


@lru_cache(maxsize=4096)
def code_digest(code: CodeType) -> str:
    """Hash the instructions and the signature. Comments, docstrings, line breaks and the file's place do not count."""
    steps = _instructions(code)
    offsets = [step.offset for step in steps]

    def argument(step: dis.Instruction) -> str:
        if isinstance(step.argval, CodeType):
            return code_digest(step.argval)
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            return str(sum(offset < step.argval for offset in offsets))
        if step.opname == "KW_NAMES":  # Python 3.11 does not resolve this constant
            return repr(code.co_consts[step.arg or 0])
        return repr(sorted(map(repr, step.argval)) if isinstance(step.argval, frozenset) else step.argval)

    text = ascii((tuple(inspect.getargs(code)), [(step.opname, argument(step)) for step in steps]))
    return hashlib.sha256(text.encode()).hexdigest()


@lru_cache(maxsize=4096)
def words(code: CodeType) -> frozenset[str]:
    """Return the names, attributes and string constants in the code."""
    found: set[str] = set()
    for part in _with_nested(code):
        found.update(part.co_names)
        for constant in part.co_consts:
            items = constant if isinstance(constant, tuple | frozenset) else (constant,)
            found.update(item for item in items if isinstance(item, str))
    return frozenset(found)


@lru_cache(maxsize=4096)
def globals_and_attributes(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the globals and the attributes that the code reads or writes."""
    steps = [step for part in _with_nested(code) for step in _instructions(part) if step.opcode in dis.hasname]
    variables = {step.argval for step in steps if step.opname.endswith(("_GLOBAL", "LOAD_NAME"))}
    attributes = {step.argval for step in steps if step.opname.endswith(("_ATTR", "_METHOD"))}
    return tuple(sorted(variables)), tuple(sorted(attributes))


@lru_cache(maxsize=4096)
def imports(code: CodeType) -> tuple[tuple[str, tuple[str, ...]], ...]:
    """Return the module of each import statement, with leading dots, and the names that are taken from it."""
    return tuple(
        ("." * steps[at - 2].argval + step.argval, steps[at - 1].argval or ())
        for steps in map(_instructions, _with_nested(code))
        for at, step in enumerate(steps)
        if step.opname == "IMPORT_NAME"
    )


@lru_cache(maxsize=4096)
def reads(code: CodeType) -> tuple[Read, ...]:
    """Return what the code and its nested functions read. An assignment such as ``x["calls"] += 1`` reads nothing."""
    steps = _instructions(code)
    stores = {_beginning(step) for step in steps if step.opname.startswith("STORE_")}
    targets = stores - {_beginning(step) for step in steps if step.opname.startswith("CALL")} - {(None, None)}
    found: list[Read] = []
    for at, step in enumerate(steps):
        if isinstance(step.argval, CodeType):
            found += reads(step.argval)
        elif step.opname in _GLOBAL_LOADS | _CLOSURE_LOADS and _beginning(step) not in targets:
            found.append(Read(step.argval, step.opname in _GLOBAL_LOADS, tuple(_accesses(steps, at + 1))))
    return tuple(dict.fromkeys(found))


def _beginning(step: dis.Instruction) -> tuple[int | None, int | None]:
    """Return the line and the column at which an instruction's expression begins."""
    place = step.positions
    return (None, None) if place is None or place.col_offset is None else (place.lineno, place.col_offset)


def _accesses(steps: Instructions, at: int) -> Iterator[Access]:
    """Yield the chain of attributes and constant items that begins at the instruction ``at``."""
    while at + 1 < len(steps):
        step, following = steps[at : at + 2]
        if step.opname in _ATTRIBUTE_LOADS and step.argval == "get" and _is_first_argument(steps, at + 1):
            yield Access("get", following.argval)
            return
        if step.opname in _ATTRIBUTE_LOADS:
            yield Access("attribute", step.argval)
            at += 1
        elif step.opname in _CONSTANT_LOADS and (following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"):
            yield Access("item", step.argval)
            at += 2
        else:
            return


def _is_first_argument(steps: Instructions, at: int) -> bool:
    """Tell whether the instruction ``at`` loads a string for a call, alone or with a constant default."""
    if steps[at].opname != "LOAD_CONST" or not isinstance(steps[at].argval, str):
        return False
    after = steps[at + 2] if steps[at + 1].opname in _CONSTANT_LOADS else steps[at + 1]
    return after.opname in ("PRECALL", "CALL")


def cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def closure(function: FunctionType) -> dict[str, Any]:
    """Return the values that a function takes from those around it."""
    values = {}
    for name, cell in cells(function).items():
        with suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return values


def global_variables(function: FunctionType) -> list[tuple[str, dict[str, Any], str]]:
    """List the label, scope and name of each global that a function names, also in the user's modules that it names."""
    names, attributes = globals_and_attributes(function.__code__)
    found = [(name, function.__globals__, name) for name in names]
    for label, module in [*closure(function).items(), *((name, function.__globals__.get(name)) for name in names)]:
        if isinstance(module, ModuleType) and is_user_code(module):
            found += [(f"{label}.{name}", vars(module), name) for name in attributes]
    return found


def variables(function: FunctionType) -> dict[str, Any]:
    """Return every outside variable that a function reads or writes, whole."""
    found = {label: scope[name] for label, scope, name in global_variables(function) if name in scope}
    return closure(function) | found


def inputs(function: FunctionType) -> dict[str, Any]:
    """Return what a function reads, by the expression that reads it: ``args.lr`` leaves ``args.out`` out."""
    enclosed = closure(function)
    values: dict[str, Any] = {}
    for read in reads(function.__code__):
        scope = function.__globals__ if read.is_global else enclosed
        if read.name in scope and read.name not in ("__file__", "__name__"):
            values |= _follow(read.name, scope[read.name], read.accesses)
    for module, names in imports(function.__code__):
        if module.startswith(".") or is_user_package(module.partition(".")[0]):  # a library's names are in the code
            with suppress(Exception):  # the function may catch this, or never get there
                values |= _imported(importlib.import_module(module, function.__globals__.get("__package__")), names)
    return values


def _follow(name: str, value: Any, accesses: tuple[Access, ...]) -> dict[str, Any]:
    """Evaluate the expression as far as is safe. A log that only grows gives nothing."""
    for position, access in enumerate(accesses):
        # What a data frame's ``loc`` or a function's attribute holds does not show in it.
        if value is os.environ or inspect.isroutine(value) or hasattr(type(value), "iloc"):
            break
        if _only_collects(value, accesses[position:]):
            return {}
        if access.kind == "attribute":
            try:
                value = getattr(value, access.key)
            except Exception:  # a property may raise anything, on a path that the function never takes
                break
            name = f"{name}.{access.key}"
        elif isinstance(value, Mapping) and access.key in value:
            value = value[access.key]
            name = f"{name}[{access.key!r}]"
        elif access.kind == "get" and type(value) is dict:
            return {}
        else:
            break
    return {name: value}


def _only_collects(value: Any, accesses: tuple[Access, ...]) -> bool:
    """Recognise ``losses.append(x)``, and ``history["loss"].append(x)`` before that list exists."""
    if accesses[-1].kind != "attribute" or accesses[-1].key not in COLLECTING:
        return False
    if isinstance(value, defaultdict):
        return len(accesses) == 2 and value.default_factory in (list, set, deque)
    return len(accesses) == 1 and isinstance(value, list | set | deque)


def _imported(module: ModuleType, names: tuple[str, ...]) -> dict[str, Any]:
    found = {}
    for name in names:
        value = getattr(module, name) if hasattr(module, name) else importlib.import_module(f".{name}", module.__name__)
        found[f"{module.__name__}.{name}"] = value
    return found or {module.__name__: module}
