"""Looks at the running script: its frames, its variables and what they hold, and its code."""

from __future__ import annotations

import ctypes
import gc
import hashlib
import io
import re
import sys
import sysconfig
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from inspect import CO_GENERATOR, CO_OPTIMIZED, getgeneratorlocals
from itertools import pairwise
from pathlib import Path
from types import (
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch

_MAX_DEPTH = 6
_MAX_ENTRIES = 128
_MAX_OBJECTS = 20_000
_SETTINGS_FILES = (".toml", ".yaml", ".yml")
_SETTINGS = re.compile("conf|cfg|param|setting")


@dataclass(frozen=True)
class Slot:
    """Where a value is kept: under `key` in a function's frame, a dict, a list or a tuple."""

    holder: Any
    key: Any

    def get(self) -> Any:
        if not isinstance(self.holder, FrameType):
            with suppress(LookupError):
                return self.holder[self.key]
            return None
        variables = self.holder.f_locals
        value = variables.get(self.key)
        _drop_tensors(variables)
        return value

    def set(self, value: Any) -> None:
        if isinstance(self.holder, FrameType):
            variables = self.holder.f_locals
            variables[self.key] = value
            if sys.version_info < (3, 13):
                # As a debugger does it. Since PEP 667 the assignment is enough.
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.holder), 0)
            _drop_tensors(variables)
        elif not isinstance(self.holder, tuple):
            self.holder[self.key] = value


def frames() -> list[FrameType]:
    """The script's calls that are under way, the innermost first."""
    outside, frame = [], sys._getframe().f_back
    while frame:
        if _package(frame) not in ("ebbtide", "_ebbtide_snapshot"):
            outside.append(frame)
        frame = frame.f_back
    # A script may be installed, like the libraries. A generator is a wrapper, such as tqdm.
    own = next((_package(f) for f in outside if not f.f_code.co_flags & CO_GENERATOR), None)
    return [f for f in outside if _package(f) == own or not is_library(f.f_code.co_filename)]


def variables(of: Iterable[FrameType]) -> dict[str, Slot]:
    """By name. One that an inner frame hides has a `^` after it."""
    found: dict[str, Slot] = {}
    seen = set()
    for frame in of:
        scopes: list[tuple[Any, list[str]]] = [(frame.f_globals, list(frame.f_globals))]
        if frame.f_code.co_flags & CO_OPTIMIZED:
            scopes.insert(0, (frame, list(frame.f_locals)))
        for holder, keys in scopes:
            for key in keys if id(holder) not in seen else ():
                name = key
                while name in found:
                    name += "^"
                if not key.startswith(("__", "@")):
                    found[name] = Slot(holder, key)
            seen.add(id(holder))
    return found


def slot_of(value: Any, name: str | None) -> Slot:
    """The script's variable that `job.track` was given, or else a place of the value's own."""
    slots = variables(frames())
    is_fixed = isinstance(value, int | float | str | bytes | tuple | np.generic | None)
    names = [name] if name and (name in slots or is_fixed) else [] if is_fixed else list(slots)
    for slot in (slots[each] for each in names if each in slots):
        if slot.get() is value:
            return slot
    if is_fixed:
        raise TypeError(
            f"job.track needs state_dict and load_state_dict, which a {type(value).__name__} "
            "lacks, or a variable under its own name, as in job.track(best=best)"
        )
    return Slot([value], 0)


def reach(
    roots: dict[str, Slot], enters: Callable[[Any], bool], depth: int = _MAX_DEPTH
) -> Iterator[tuple[str, Slot, Any]]:
    """Each object under `roots`, once and by its shortest path. It runs none of their code."""
    return ((path, slot, it) for path, slot, it, first in places(roots, enters, depth) if first)


def places(
    roots: dict[str, Slot], enters: Callable[[Any], bool], depth: int = _MAX_DEPTH
) -> Iterator[tuple[str, Slot, Any, bool]]:
    """As `reach`, with an object's further places too. Each says whether it is the first."""
    queue = deque((path, slot, 0) for path, slot in roots.items())
    seen: dict[int, Any] = {}
    while queue and len(seen) < _MAX_OBJECTS:
        path, slot, level = queue.popleft()
        value = slot.get()
        # Equal numbers are often one object.
        if type(value) not in (int, float, type(None)):
            if id(value) in seen:
                yield path, slot, value, False
                continue
            seen[id(value)] = value
        yield path, slot, value, True
        if level < depth and enters(value):
            queue.extend((path + step, inner, level + 1) for step, inner in _inside(value))


def own_slots() -> list[Slot]:
    """The script's variables, and the entries of its own objects and containers."""
    roots = variables(frames())
    holders = (value for _, _, value in reach(roots, _is_the_scripts) if _is_the_scripts(value))
    return [*roots.values(), *(slot for holder in holders for _, slot in _inside(holder))]


def used_by(thing: object) -> Iterator[Any]:
    """What it holds, and what the script's code in it names: globals, closures and arguments."""
    queue, seen = deque([thing]), {id(thing): thing}
    while queue and len(seen) < _MAX_OBJECTS:
        yield (value := queue.popleft())
        for inner in _named_by(value):
            if id(inner) not in seen and type(inner) not in (int, float, str):
                seen[id(inner)] = inner
                queue.append(inner)


def is_container(kind: type) -> bool:
    return issubclass(kind, dict | list | tuple | Namespace | SimpleNamespace)


def is_own(kind: type) -> bool:
    """Whether the script has defined this class."""
    if kind.__module__.partition(".")[0] in ("builtins", "ebbtide"):
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or bool(file and not is_library(file))


def is_plain_iterator(thing: object) -> bool:
    """A generator object, or one such as `map` and `islice` make. None can begin again."""
    return isinstance(thing, Iterator) and type(thing).__module__ in ("builtins", "itertools")


@cache
def is_library(file: str) -> bool:
    installed = "/site-packages/" in file or "/dist-packages/" in file
    return installed or file.startswith(("<frozen", sysconfig.get_path("stdlib") + "/"))


def own_globals() -> list[tuple[str, Any]]:
    """The variables at the top of the script and of its modules, in one order on all workers."""
    spaces = [_attributes(module) for _, module in sorted(sys.modules.copy().items())]
    own = [space for space in spaces if not is_library(space.get("__file__") or "<frozen")]
    return [(name, space[name]) for space in own for name in sorted(space)]


def code_digest() -> str:
    """Of the script, the modules that it has loaded from its folder, and its settings files."""
    digest = hashlib.sha256()
    words = [part for word in sys.argv for part in word.split("=")]
    files = {
        Path(word)
        for option, word in pairwise(words)
        # Other JSON files are as likely to be results.
        if word.endswith(_SETTINGS_FILES) or (word.endswith(".json") and _SETTINGS.search(option))
    }
    if script := getattr(sys.modules["__main__"], "__file__", None):
        folder = f"{Path(script).absolute().parent}/"
        files.add(Path(script).absolute())
        for name, module in sys.modules.copy().items():
            file = _attributes(module).get("__file__") or ""
            is_ours = name.partition(".")[0] == "ebbtide"
            if file.startswith(folder) and not (is_ours or is_library(file)):
                files.add(Path(file))
    for file in sorted(files):
        # In a job this reads the code as it was submitted, which is what runs.
        with suppress(OSError), io.open_code(str(file.absolute())) as code:
            digest.update(code.read())
    return digest.hexdigest()[:8]


def _is_the_scripts(value: Any) -> bool:
    kind = type(value)
    return is_container(kind) or (is_own(kind) and not issubclass(kind, torch.nn.Module))


def _named_by(value: Any) -> Iterator[Any]:
    kind = type(value)
    if kind is GeneratorType:
        if frame := value.gi_frame:
            yield from getgeneratorlocals(value).values()
            yield from _globals_in(frame.f_code, frame.f_globals)
    elif kind is FunctionType:
        if not is_library(value.__code__.co_filename):
            yield from (value.__defaults__, value.__kwdefaults__)
            yield from gc.get_referents(*value.__closure__ or ())
            yield from _globals_in(value.__code__, value.__globals__)
    elif kind is MethodType:
        yield value.__self__
    elif is_plain_iterator(value):
        yield from gc.get_referents(value)
    elif issubclass(kind, type):
        yield from (each for base in filter(is_own, value.__mro__) for each in vars(base).values())
    elif _is_the_scripts(value) or issubclass(kind, Iterable | partial):
        yield kind
        yield from (slot.get() for _, slot in _inside(value))


def _globals_in(code: CodeType, space: dict[str, Any]) -> Iterator[Any]:
    if not is_library(code.co_filename):
        yield from (space[name] for name in code.co_names if name in space)
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                yield from _globals_in(inner, space)


def _inside(value: Any) -> Iterator[tuple[str, Slot]]:
    kind = type(value)
    if issubclass(kind, dict | list | tuple):
        if len(value) <= _MAX_ENTRIES:
            keys = list(value) if issubclass(kind, dict) else range(len(value))
            yield from ((f"[{k!r}]", Slot(value, k)) for k in keys if type(k) in (str, int))
    elif issubclass(kind, partial):
        yield from _inside((value.func, value.args, value.keywords))
    elif issubclass(kind, MethodType):
        yield from _inside((value.__self__,))
    elif not issubclass(kind, type | ModuleType | FunctionType | torch.Tensor):
        attributes = _attributes(value)
        yield from ((f".{name}", Slot(attributes, name)) for name in list(attributes))


def _attributes(thing: object) -> dict[str, Any]:
    with suppress(AttributeError):
        if isinstance(attributes := object.__getattribute__(thing, "__dict__"), dict):
            return attributes
    return {}


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _drop_tensors(variables: Any) -> None:
    """Before Python 3.13 `f_locals` is a copy, which would keep the last step's tensors alive."""
    if sys.version_info < (3, 13):
        for name in [name for name, value in variables.items() if type(value) is torch.Tensor]:
            del variables[name]
