"""What a traced module stands for: its executables, their weights and state, and where they are loaded."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import operator
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch

from ..aot import archive, container, padding
from ..aot.aliasing import shares_storage
from ..aot.executable import Executable, joint_footprint
from ..aot.specs import Tensors, states_in
from ..runtime import events
from . import cores
from .batching import run_in_pieces

KIND = "traced model"


class Replica(NamedTuple):
    """What DataParallel asks of its own calls. `split_axis` is None if the batch was left whole."""

    dynamic_batch: bool
    split_axis: int | None


replica: contextvars.ContextVar[Replica | None] = contextvars.ContextVar("replica", default=None)


class Bucket(NamedTuple):
    executable: Executable
    weights: Tensors


@dataclasses.dataclass
class Settings:
    """These travel in the saved file."""

    inline_weights: bool = True
    is_bucketed: bool = False
    dynamic_batch: bool = False
    lazy_load: bool = False
    async_load: bool = False
    # The names of the state that a bucket's preprocessor is given, in order.
    shared_state: tuple[str, ...] = ()


class TracedModel:
    def __init__(self, buckets: Sequence[Bucket], state: Tensors, settings: Settings) -> None:
        self.buckets, self.state, self.settings = _sharing_weights(buckets), state, settings
        self.target = buckets[0].executable.target
        self.weights_on_device = settings.inline_weights or settings.is_bucketed
        self._request: cores.Request | None = None
        self._loading: Future[None] | None = None
        self._lock = threading.RLock()
        self._check_lock = threading.Lock()
        # Each bucket's index, with the ways of padding and splitting that were found to leave its results alone.
        self._harmless: set[Hashable] = set()

    def load(self, chosen: tuple[int, ...] | None = None) -> None:
        """Move to the chosen cores or, if none are given, see that the model is on some."""
        loading, self._loading = self._loading, None
        if loading:
            loading.result()
        self._occupy(chosen)

    def _occupy(self, chosen: tuple[int, ...] | None) -> None:
        with self._lock:
            if chosen or not cores.occupied_by(self):
                chosen = chosen or cores.choose(self._request, self.target)
                cores.occupy(self, chosen, self._footprint(), self.target)

    def placed_on(self) -> tuple[int, ...]:
        if self._loading:
            self.load()
        return cores.occupied_by(self)

    def _footprint(self) -> dict[str, int]:
        if not self.settings.is_bucketed:
            return self.buckets[0].executable.footprint()
        return joint_footprint(self.buckets) | {"state": sum(x.nbytes for x in self.state.values())}

    def with_weights(self, checkpoint: Mapping[str, torch.Tensor]) -> list[Bucket]:
        """The buckets as they would be with other weights."""
        executables = [bucket.executable for bucket in self.buckets]
        specs = [spec for each in executables for spec in each.captured.weights]
        if specs and all(spec.find(checkpoint) is None for spec in specs):
            names = ", ".join(dict.fromkeys(spec.name for spec in specs))
            raise ValueError(f"All of the traced model's weights are missing: {names}.")
        return _sharing_weights(
            [Bucket(each, each.captured.weights_from(checkpoint)) for each in executables]
        )

    def state_from(self, checkpoint: Mapping[str, torch.Tensor]) -> Tensors:
        """The state that a checkpoint has values for."""
        specs = {spec.name: spec for bucket in self.buckets for spec in bucket.executable.captured.state}
        whole = [spec._replace(shape=tuple(self.state[name].shape)) for name, spec in specs.items()]
        return states_in([checkpoint], whole)[0]

    def replace(self, buckets: list[Bucket], state: Tensors) -> None:
        with self._lock:
            self.buckets, self.state, self._harmless = buckets, self.state | state, set()

    def call(self, method: str, tensors: list[torch.Tensor], texts: list[str]) -> list[torch.Tensor]:
        """What the module's TorchScript asks for. Saved files hold such calls, so none may change."""
        match method:
            case "forward":
                return self._forward(tensors)
            case "state":
                return [self.state[name] for name in self.settings.shared_state]
            # Files of version 1 call the first two, which are not given the inputs as they were before padding.
            case "bucket" | "bucket on views" | "padded" | "padded on views":
                index, *rest = tensors
                names = self.settings.shared_state if method.endswith("views") else ()
                views = {name: rest.pop(0) for name in names}
                count = len(self.buckets[0].executable.captured.inputs) if method.startswith("padded") else 0
                return self._run_padded(int(index), rest[:count], rest[count:], views)
            case "refuse":
                raise RuntimeError(texts[0])
        raise RuntimeError(f"The module calls {method!r}, which this release lacks. Upgrade torch-neuronsim.")

    def _forward(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        captured = self.buckets[0].executable.captured
        is_dynamic, axis = replica.get() or (self.settings.dynamic_batch, None)
        if is_dynamic and captured.mismatch([x.shape for x in inputs]):
            return run_in_pieces(lambda piece: self._run(0, piece, {}, split_axis=0), captured, inputs)
        return self._run(0, inputs, {}, axis)

    def _run_padded(
        self, index: int, given: list[torch.Tensor], padded: list[torch.Tensor], views: Tensors
    ) -> list[torch.Tensor]:
        if not 0 <= index < len(self.buckets):
            raise RuntimeError(f"The bucket kernel chose bucket {index}, and there are {len(self.buckets)}.")
        executable, weights = self.buckets[index]
        captured, held = executable.captured, weights | self.state | views
        if given and any(not shares_storage(given[n], padded[n]) for n in captured.written_inputs):
            raise RuntimeError(
                "The model writes to an input, and the bucket kernel gave it a copy. Clone that input in the model."
            )
        grown = tuple(tuple(map(operator.lt, x.shape, y.shape)) for x, y in zip(given, padded, strict=False))
        if any(map(any, grown)):
            self._check_once((index, grown), lambda: padding.check_padding(captured, held, given, padded))
        return self._run(index, padded, views, (replica.get() or Replica(False, None)).split_axis)

    def _check_once(self, key: Hashable, check: Callable[[], bool]) -> None:
        with self._check_lock:
            if key not in self._harmless and check():
                self._harmless.add(key)

    def _run(
        self, index: int, inputs: Sequence[torch.Tensor], views: Tensors, split_axis: int | None
    ) -> list[torch.Tensor]:
        self.load()
        executable, weights = self.buckets[index]
        if split_axis is not None and not executable.captured.mismatch([x.shape for x in inputs]):
            check = functools.partial(padding.check_split, executable.captured, weights, inputs, split_axis)
            self._check_once((index, split_axis), check)
        sent = 0 if self.weights_on_device else sum(x.nbytes for x in weights.values())
        events.emit(events.Upload(sent))
        with self._lock if self.state else contextlib.nullcontext():
            return executable.run(weights, self.state | views, inputs)

    def to_bytes(self) -> bytes:
        with self._lock:
            buckets = [[executable.to_bytes(), weights] for executable, weights in self.buckets]
            return archive.pack(
                KIND, {"buckets": buckets, "state": self.state, "settings": vars(self.settings)}
            )

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> TracedModel:
        with archive.unpacked(data, KIND, name) as fields:
            buckets = [Bucket(Executable.from_bytes(x, "its executable"), w) for x, w in fields["buckets"]]
            model = cls(buckets, fields["state"], Settings(**fields["settings"]))
        model._request = cores.requested.get()
        if model.settings.lazy_load:
            return model
        chosen = cores.choose(model._request, model.target)
        if model.settings.async_load:
            loader = ThreadPoolExecutor(1, "neuronsim-load")
            model._loading = loader.submit(contextvars.copy_context().run, model._occupy, chosen)
            loader.shutdown(wait=False)
        else:
            model.load(chosen)
        return model


container.READERS[KIND] = TracedModel.from_bytes


def models_in(module: object) -> list[TracedModel]:
    return [each for each in container.contents(module) if isinstance(each, TracedModel)]


def required_in(module: object, caller: str) -> list[TracedModel]:
    if not (models := models_in(module)):
        raise ValueError(
            f"{caller} takes a traced model, and this {type(module).__name__} holds none. Trace it first."
        )
    return models


def _sharing_weights(buckets: Sequence[Bucket]) -> list[Bucket]:
    """Buckets hold one copy of each weight on which they agree."""
    first: Tensors = {}

    def shared(name: str, weight: torch.Tensor) -> torch.Tensor:
        known = first.setdefault(name, weight)
        return known if known is weight or (known.dtype == weight.dtype and known.equal(weight)) else weight

    return [Bucket(each, {name: shared(name, x) for name, x in weights.items()}) for each, weights in buckets]
