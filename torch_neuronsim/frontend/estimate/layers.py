"""A model's repeated layers: where they are, which of them must be traced, and a copy that has only those."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import nn

from ... import _torch
from ..._torch.modules import children
from .replica import Replicator
from .survey import Seam

_Holder = TypeVar("_Holder")

# The first and the last layer are always traced, and one for those between.
_FEWEST_LAYERS = 4


class Layer(NamedTuple):
    """A child of a container. `keys` are its own, and those of the children with no weights that follow it."""

    container: nn.Module
    prefix: str
    keys: tuple[str, ...]

    @property
    def module(self) -> nn.Module:
        return children(self.container)[self.keys[0]]

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(self.prefix + key for key in self.keys)


def find_layers(module: nn.Module, prefix: str = "") -> Iterator[Layer]:
    """The children of the outermost containers in which several have weights of the same shapes."""
    named = {key: child for key, child in children(module).items() if child is not None}
    if isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict):
        shapes = {key: tuple(x.shape for _, x in _torch.own_tensors(child)) for key, child in named.items()}
        if max(Counter(filter(None, shapes.values())).values(), default=0) >= _FEWEST_LAYERS:
            keys = list(named)
            starts = [n for n, key in enumerate(keys) if shapes[key]]
            for start, stop in zip(starts, [*starts[1:], len(keys)], strict=True):
                yield Layer(module, prefix, tuple(keys[start:stop]))
            return
    for key, child in named.items():
        yield from find_layers(child, f"{prefix}{key}.")


def representatives(seams: Sequence[Seam], reach: int, train: bool) -> list[int]:
    """For each layer, the one that is traced in its stead, which may be itself.

    That one has the same seams, as far as `reach` on either side, and still has them with the others gone. The first
    layer of a kind stands for no other, since it does the work that they share. So does the last, going backward.
    """
    numbers: dict[Hashable, int] = {}
    kinds = [numbers.setdefault(seam.after, len(numbers)) for seam in seams[:-1]]
    joints = [numbers.setdefault(seam, len(numbers)) for seam in seams]
    ends = {kinds.index(kind) for kind in set(kinds)}
    ends |= {len(kinds) - 1 - kinds[::-1].index(kind) for kind in set(kinds) if train}

    def around(layer: int, after: int) -> tuple[int, ...]:
        return tuple(joints[max(0, layer + 1 - reach) : layer + after])

    contexts = [(around(n, reach + 1), n in ends and (n,)) for n in range(len(kinds))]
    traced: dict[Hashable, int] = {}
    chosen: list[int] = []
    while (start := len(chosen)) < len(kinds):
        novel = next((n for n in range(start, len(kinds)) if contexts[n] not in traced), start)
        resumed = next(n for n in range(novel, start - 1, -1) if around(n, reach) == around(start, reach))
        chosen += [*(traced[context] for context in contexts[start:resumed]), resumed]
        traced[contexts[resumed]] = resumed
    return chosen


class Bypass(nn.Module):
    """Holds the place of a layer that is left out. `results` is the length of the tuple that it returned, if it did."""

    def __init__(self, results: int | None = None) -> None:
        super().__init__()
        self.results = results

    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return x if self.results is None else (x, *[None] * (self.results - 1))


def copy_without(
    holder: _Holder,
    replicator: Replicator,
    layers: Sequence[Layer],
    omitted: Mapping[int, int | None],
    closes_up: bool = True,
) -> tuple[_Holder, list[Layer]]:
    """A copy of what holds the layers, with some taken out or else bypassed, and the others as they are named there.

    `omitted` has the `results` for each one's `Bypass`.
    """
    for n, results in omitted.items():
        replicator.substitute(layers[n].module, Bypass(results))
    copy = replicator(holder)
    layers = [layer._replace(container=replicator(layer.container)) for layer in layers]
    for layer in (layers[n] for n in omitted):
        held = children(layer.container)
        for key in layer.keys:
            if closes_up:
                del held[key]
            elif not isinstance(held[key], Bypass):
                held[key] = Bypass()
    renamed: dict[tuple[nn.Module, str], str] = {}
    for container in {layer.container for layer in layers if isinstance(layer.container, nn.ModuleList)}:
        named = dict(held := children(container))
        held.clear()
        for number, (key, child) in enumerate(named.items()):
            renamed[container, key], held[str(number)] = str(number), child
    return copy, [
        layer._replace(keys=tuple(renamed.get((layer.container, key), key) for key in layer.keys))
        for n, layer in enumerate(layers)
        if n not in omitted
    ]
