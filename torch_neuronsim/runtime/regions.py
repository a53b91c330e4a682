"""Runs one device region: finds its program for a call's sizes, and gives it the call's tensors."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from .._torch import storage_identity, without_dispatch_modes
from ..cache.entries import GraphCache
from ..compiler.binding import bind_region
from ..compiler.context import Place
from ..compiler.dump import Dump
from ..compiler.plan import Region, Role, TensorSpec
from ..compiler.sizes import Bindings, Size, symbols_in
from ..compiler.toolchain import Toolchain
from ..lru import LRUCache
from ..machine.program import Buffer, Program
from . import device, events
from .load_program import Loaded, Loader

_PROGRAMS_HELD = 16
# AOTAutograd makes a graph's first call under a dispatch mode, which would see every simulated instruction.
_unwatched = without_dispatch_modes


class _Prepared(NamedTuple):
    """What a slot holds for a result of the load program. `loaded` is None in a dry run."""

    loaded: Loaded | None
    identity: Hashable


class RegionRunner:
    def __init__(
        self, region: Region, number: int, toolchain: Toolchain, dump: Dump, cache: GraphCache | None
    ) -> None:
        self._region, self._number, self._toolchain, self._dump = region, number, toolchain, dump
        self._cache, self._symbols = cache, _symbols_of(region)
        self._programs: LRUCache[Hashable, tuple[Program, Loader | None]] = LRUCache(_PROGRAMS_HELD)
        self._rounding = device.rounding_noise(toolchain.options)

    def run(self, slots: dict[Any, Any], sizes: Bindings, dry: bool) -> None:
        """Read the region's inputs from `slots`, and put its outputs there."""
        region, specs = self._region, self._region.tensors
        program, loader = self._programs.get(sizes.all(self._symbols), lambda: self._bind(sizes))
        given = {buffer: slots[specs[buffer].slot] for buffer in region.inputs}
        made: dict[int, Any]
        if loader:
            with _unwatched():
                loaded = {} if dry else loader.load(self._hbm(program, given, sizes))
            made = {b: _Prepared(loaded.get(b), _identity_of_result(specs[b], slots)) for b in region.outputs}
        else:
            made = {buffer: _allocate(specs[buffer], sizes) for buffer in region.outputs}
            if not dry:
                prepared = {b: x.loaded for b, x in given.items() if isinstance(x, _Prepared) and x.loaded}
                aliases = {buffer: loaded.alias for buffer, loaded in prepared.items() if loaded.alias}
                hbm = self._hbm(program, given | made, sizes)
                with _unwatched():
                    device.core_for(self._toolchain.target).run(program, hbm, aliases, self._rounding)
        slots.update((specs[buffer].slot, value) for buffer, value in made.items())
        if program.launches:
            events.announce(lambda: self._event(program, given, sizes))

    def _bind(self, sizes: Bindings) -> tuple[Program, Loader | None]:
        region = self._region
        bind = functools.partial(bind_region, region, sizes, self._toolchain)
        program = self._cache.program(self._number, sizes.all(self._symbols), bind) if self._cache else bind()
        if self._dump:
            named = "".join(f"_{symbol}={sizes[symbol]}" for symbol in self._symbols)
            self._dump.write(f"program_{self._number}_{region.place}{named}.txt", program.listing())
        return program, Loader(program, self._toolchain.target) if region.place is Place.LOAD else None

    def _hbm(self, program: Program, values: dict[int, Any], sizes: Bindings) -> dict[int, torch.Tensor]:
        return {b: _flat(x, self._region.tensors[b], program.buffers[b], sizes) for b, x in values.items()}

    def _event(self, program: Program, given: dict[int, Any], sizes: Bindings) -> events.ProgramRun:
        specs = self._region.tensors
        inputs = {buffer: (specs[buffer].role, _identity(value)) for buffer, value in given.items()}
        transferred = sum(program.buffers[n].nbytes for n, spec in enumerate(specs) if spec.transferred)
        is_load = self._region.place is Place.LOAD
        return events.ProgramRun(
            program, self._toolchain.target, inputs, transferred, is_load, (self._region, sizes)
        )


def _allocate(spec: TensorSpec, sizes: Bindings) -> torch.Tensor:
    shape, strides = sizes.all(spec.layout.shape), sizes.all(spec.layout.strides)
    return torch.empty_strided(shape, strides, dtype=spec.dtype, device="cpu")


def _flat(value: Any, spec: TensorSpec, buffer: Buffer, sizes: Bindings) -> torch.Tensor:
    """A value as HBM. A host op may give other strides than were traced, and then it is laid out anew."""
    if isinstance(value, _Prepared):
        assert value.loaded is not None
        return value.loaded.flat
    strides = sizes.all(spec.layout.strides)
    pairs = zip(value.shape, value.stride(), strides, strict=True)
    if buffer.size and any(size > 1 and actual != wanted for size, actual, wanted in pairs):
        assert spec.role is not Role.STATE, "a mutated input has other strides than were traced"
        distinct = value.detach()[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)]
        value = torch.empty_strided(distinct.shape, strides, dtype=spec.dtype, device="cpu").copy_(distinct)
    return device.as_hbm(value, buffer)


def _identity(value: Any) -> Hashable:
    return (
        value.identity if isinstance(value, _Prepared) else (storage_identity(value), value.storage_offset())
    )


def _identity_of_result(spec: TensorSpec, slots: dict[int, Any]) -> Hashable:
    """Equal for the same work on the same weights, so that two graphs of one model share it in HBM."""
    weights, work = spec.recipe or ((), "")
    return (
        tuple(_identity(slots[slot]) for slot in weights if slot in slots),
        work,
        spec.layout,
        spec.stored_as,
    )


def _symbols_of(region: Region) -> list[Size]:
    layouts = [spec.layout for spec in region.tensors] + [
        x for each in region.launches for _, x in each.tensors
    ]
    sizes = {size for shape, strides, offset in layouts for size in (*shape, *strides, offset)}
    sizes.update(symbol for launch in region.launches for symbol in launch.symbols)
    return sorted(symbols_in(sizes), key=str)
