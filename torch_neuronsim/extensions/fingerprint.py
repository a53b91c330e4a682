"""Digests of plugins' code and state, by which a cache knows that a plugin was edited.

Two things are read: the files of the plugin's package, and the live objects that its hooks can reach
through attributes, closures and globals. Other libraries count by name and version.
"""

import copyreg
import dis
import enum
import functools
import importlib.util
import logging
import os
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import xxhash

from .._torch import OpOverload, OpOverloadPacket

OWN_PACKAGES = ("torch_neuronsim", "neuronsim_passes", "neuronsim_codegen")

_BY_REPR = (types.NoneType, types.EllipsisType, int, float, complex, enum.Enum, logging.Logger)
_TORCH_BY_REPR = (torch.dtype, torch.device, torch.layout, torch.memory_format, OpOverload, OpOverloadPacket)
_CLASS_BOOKKEEPING = {"__dict__", "__weakref__", "__slotnames__", "_abc_impl", "__dataclass_fields__"}
_LARGEST_FILE_READ = 1 << 22
_MAX_OBJECTS = 100_000


@functools.cache
def own_fingerprint() -> str:
    """That of the core and the built-in plugins, as they were when this process first asked."""
    return xxhash.xxh3_128_hexdigest("".join(map(_files_digest, OWN_PACKAGES)).encode())


def fingerprint(packages: Sequence[str], reachable: object) -> str | None:
    """None if something in reach does not show its state, as a lock or an open file does not."""
    hasher = _Hasher(packages)
    try:
        for package in packages:
            hasher.add_package(package)
        hasher.add(reachable)
    except Exception:  # An object's own __reduce_ex__ may refuse with anything.
        return None
    return hasher.digest.hexdigest()


def _roots(package: str) -> list[Path]:
    if module := sys.modules.get(package):
        found = vars(module).get("__path__") or [vars(module).get("__file__")]
    else:
        spec = importlib.util.find_spec(package) if package else None
        found = (spec.submodule_search_locations or [spec.origin]) if spec else []
    return [Path(root) for root in found if root]


def _files_digest(package: str) -> str:
    digest = xxhash.xxh3_128()
    for root in _roots(package):
        for path in _files(root):
            status = path.stat()
            digest.update(os.fsencode(f"{path.relative_to(root)} {status.st_size}"))
            is_large = status.st_size > _LARGEST_FILE_READ
            digest.update(b"%d" % status.st_mtime_ns if is_large else path.read_bytes())
    return digest.hexdigest()


def _files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            if not child.name.startswith((".", "__pycache__")):
                yield from _files(child)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


class _Hasher:
    def __init__(self, packages: Sequence[str]) -> None:
        self.digest = xxhash.xxh3_128()
        self._packages = packages
        self._is_library: dict[str, bool] = {}
        # Holding each object keeps its id from being given to another.
        self._seen: dict[int, tuple[int, object]] = {}

    def add_package(self, module: str | None) -> bool:
        """Add a library's version or another package's files, and return whether it is a library."""
        package = (module or "").partition(".")[0]
        if package not in self._is_library:
            is_library = self._is_library[package] = (
                package in (*OWN_PACKAGES, "torch")
                or package in sys.stdlib_module_names
                or (
                    package not in self._packages
                    and any("-packages" in str(root) for root in _roots(package))
                )
            )
            version = getattr(sys.modules.get(package), "__version__", "")
            self._write(package, version if is_library else _files_digest(package))
        return self._is_library[package]

    def add(self, value: Any) -> None:
        if isinstance(value, str):
            # A plugin that reads an environment variable has its name among its strings.
            self._write(value, value.isidentifier() and os.environ.get(value))
        elif isinstance(value, _BY_REPR + _TORCH_BY_REPR):
            self._write(value)
        elif isinstance(value, bytes):
            self._write(xxhash.xxh3_128_hexdigest(value))
        elif type(value) is tuple:
            self._add_all(value)
        elif id(value) in self._seen:
            self._write("again", self._seen[id(value)][0])
        elif len(self._seen) > _MAX_OBJECTS:
            raise OverflowError
        else:
            self._seen[id(value)] = len(self._seen), value
            self._write(type(value).__qualname__)
            self._add_all(self._parts(value))

    def _write(self, *items: object) -> None:
        self.digest.update(ascii(items).encode())

    def _add_all(self, values: Iterable[Any]) -> None:
        self._write("(")
        for value in values:
            self.add(value)
        self._write(")")

    def _parts(self, value: Any) -> Iterable[Any]:
        if type(value) is list:
            return value
        if type(value) in (dict, types.MappingProxyType):
            return value.items()
        match value:
            case set() | frozenset():
                return sorted(value, key=repr)
            case torch.Tensor():
                content = value.detach().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
                return value.dtype, tuple(value.shape), content
            case types.ModuleType():
                return value.__name__, self.add_package(value.__name__)
            case types.CodeType():
                return (
                    value.co_code,
                    value.co_consts,
                    value.co_names,
                    value.co_varnames,
                    value.co_exceptiontable,
                )
            case types.FunctionType():
                return self._function_parts(value)
            case types.MethodType():
                return value.__func__, value.__self__
            case type() if self.add_package(value.__module__):
                return value.__module__, value.__qualname__
            case type():
                return value.__bases__, *(
                    item for item in vars(value).items() if item[0] not in _CLASS_BOOKKEEPING
                )
            case property():
                return (value.fget,)
            case functools.cached_property():
                return (value.func,)
            case torch.library.CustomOpDef():
                return (repr(value),)
            case _ if callable(value) and hasattr(value, "__wrapped__"):
                return (value.__wrapped__,)
            case classmethod():
                return (value.__func__,)
            case _ if type(value).__name__ == "_tuplegetter":
                return ()
        # Anything else is what pickle would take it for.
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return getattr(value, "__module__", None), reduced
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]

    def _function_parts(self, function: types.FunctionType) -> Iterator[Any]:
        yield function.__module__, function.__qualname__
        is_library = self.add_package(function.__globals__.get("__name__"))
        if is_library and not hasattr(function, "__wrapped__") and "<locals>" not in function.__qualname__:
            return
        yield function.__code__, function.__defaults__, function.__kwdefaults__
        yield tuple(cell.cell_contents for cell in function.__closure__ or ())
        if is_library:
            return
        yield vars(function)
        codes = list(_nested(function.__code__))
        names = dict.fromkeys(name for code in codes for name in code.co_names)
        for step in (step for code in codes for step in dis.get_instructions(code)):
            if step.opname == "IMPORT_NAME":
                self.add_package(step.argval)
            elif step.opname == "LOAD_GLOBAL" and step.argval in function.__globals__:
                yield (held := function.__globals__[step.argval])
                if isinstance(held, types.ModuleType) and not self.add_package(held.__name__):
                    yield tuple(vars(held).get(name) for name in names)
