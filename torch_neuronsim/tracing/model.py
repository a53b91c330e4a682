"""What a traced module's TorchScript calls: a `LoadedModel`, with the settings of AWS's `torch_neuronx`."""

import dataclasses
from contextvars import ContextVar
from typing import NamedTuple, Self

import torch

from ..aot import container, saved
from ..aot.model import LoadedModel
from ..aot.padding import run_in_pieces
from ..aot.specs import Tensors
from ..runtime import cores


class Replica(NamedTuple):
    """What DataParallel asks of its own calls. `split_axis` is None if the batch was left whole."""

    dynamic_batch: bool
    split_axis: int | None


replica: ContextVar[Replica | None] = ContextVar("replica", default=None)
# What the enclosing block asks for the models that `torch.jit.load` reads.
requested_cores: ContextVar[cores.Request | None] = ContextVar("requested_cores", default=None)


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
    def __init__(self, loaded: LoadedModel, settings: Settings, request: cores.Request | None = None) -> None:
        self.loaded, self.settings, self._request = loaded, settings, request
        self.graphs = [bucket.graph for bucket in loaded.buckets.values()]
        loaded.weights_are_resident = settings.inline_weights or settings.is_bucketed

    def call(self, method: str, tensors: list[torch.Tensor], texts: list[str]) -> list[torch.Tensor]:
        """What the module's TorchScript asks for. Saved files hold such calls, so none may change."""
        match method:
            case "forward":
                return self._forward(tensors)
            case "state":
                return [self.loaded.state[0][name] for name in self.settings.shared_state]
            # Files of version 1 call the first two, which are not given the inputs as they were before padding.
            case "bucket" | "bucket on views" | "padded" | "padded on views":
                index, *rest = tensors
                names = self.settings.shared_state if method.endswith("views") else ()
                views = {name: rest.pop(0) for name in names}
                count = len(self.graphs[0].inputs) if method.startswith("padded") else 0
                return self._run_padded(str(int(index)), rest[:count], rest[count:], views)
            case "refuse":
                raise RuntimeError(texts[0])
        raise RuntimeError(f"The module calls {method!r}, which this release lacks. Upgrade torch-neuronsim.")

    def _forward(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        self.loaded.ensure_loaded(self._request)
        graph, run = self.graphs[0], self.loaded.run_one_rank
        is_dynamic, axis = replica.get() or (self.settings.dynamic_batch, None)
        if is_dynamic and graph.mismatch([x.shape for x in inputs]):
            return run_in_pieces(lambda piece: run("0", piece, {}, 0), graph, inputs)
        return run("0", inputs, {}, axis)

    def _run_padded(
        self, key: str, given: list[torch.Tensor], padded: list[torch.Tensor], views: Tensors
    ) -> list[torch.Tensor]:
        if key not in self.loaded.buckets:
            raise RuntimeError(f"The bucket kernel chose bucket {key}, and there are {len(self.graphs)}.")
        self.loaded.check_padding(key, given, padded, views)
        self.loaded.ensure_loaded(self._request)
        _, axis = replica.get() or (False, None)
        return self.loaded.run_one_rank(key, padded, views, axis)

    def to_bytes(self) -> bytes:
        return saved.pack_one_rank(self.loaded, vars(self.settings))

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> Self:
        loaded, settings = saved.unpack_one_rank(data, name, Settings)
        model = cls(loaded, settings, requested_cores.get())
        if not settings.lazy_load:
            load = loaded.load_in_background if settings.async_load else loaded.load
            load(cores.choose(model._request, loaded.target))
        return model


container.READERS[saved.ONE_RANK] = TracedModel.from_bytes


def models_in(module: object) -> list[TracedModel]:
    return [each for each in container.contents(module) if isinstance(each, TracedModel)]


def required_in(module: object, caller: str) -> list[TracedModel]:
    if not (models := models_in(module)):
        raise ValueError(
            f"{caller} takes a traced model, and this {type(module).__name__} holds none. Trace it first."
        )
    return models
