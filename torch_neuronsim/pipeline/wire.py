"""Carries Python values between ranks. Their tensors go by send instructions, and the rest as a pickled header."""

import functools
import io
import pickle
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..distributed import channels
from ..machine import dtypes, patterns
from ..machine.isa.send import Send
from ..machine.memory import Argument, View
from ..machine.program import Block, Buffer, Call, Launch, Origin, Program
from ..machine.targets import Target
from ..runtime import device
from .scheduler import Pass


class Route(NamedTuple):
    """Parcels of one route arrive in the order in which they were sent."""

    sender: int
    receiver: int
    channel: int


class Form(NamedTuple):
    """A tensor but for its values. It keeps its strides, so a broadcast mask is sent once."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    @staticmethod
    def of(tensor: Tensor) -> "Form":
        return Form(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.requires_grad)

    @property
    def nbytes(self) -> int:
        return patterns.span(self.shape, self.strides) * self.dtype.itemsize


class Parcel(NamedTuple):
    """A value taken apart. `tensors` holds each once, wherever in the value it was."""

    pickled: bytes
    forms: list[Form]
    tensors: list[Tensor]

    @staticmethod
    def of(value: Any) -> "Parcel":
        places: dict[Tensor, int] = {}

        class Packer(pickle.Pickler):
            def persistent_id(self, obj: Any) -> int | None:
                return places.setdefault(obj, len(places)) if isinstance(obj, Tensor) else None

        Packer(file := io.BytesIO()).dump(value)
        return Parcel(file.getvalue(), list(map(Form.of, places)), list(places))

    def opened(self) -> Any:
        tensors = self.tensors

        class Unpacker(pickle.Unpickler):
            def persistent_load(self, place: int) -> Tensor:
                return tensors[place]

        return Unpacker(io.BytesIO(self.pickled)).load()

    def program(self, route: Route) -> Program:
        """What sends the tensors."""
        return _sending(tuple(form.nbytes for form in self.forms if form.nbytes), route)


@functools.lru_cache(maxsize=64)
def _sending(sizes: tuple[int, ...], route: Route) -> Program:
    views = (View(Argument(0, dtypes.uint8), dtypes.uint8, (size,), (1,)) for size in sizes)
    blocks = (Block("send", [Send(view, *route)]) for view in views)
    launch = Launch(Origin("send"), tuple(Call(block, ((n, 0),)) for n, block in enumerate(blocks)))
    return Program(
        [Buffer(dtypes.uint8, size) for size in sizes], [launch], frozenset(range(len(sizes))), frozenset()
    )


def send(parcel: Parcel, route: Route, target: Target) -> None:
    header = torch.frombuffer(bytearray(pickle.dumps((parcel.pickled, parcel.forms))), dtype=torch.uint8)
    for part in (torch.tensor([len(header)], device="cpu").view(torch.uint8), header):
        channels.post(part, route.receiver, route.channel)
    spans = [
        x.detach().as_strided((form.nbytes // x.itemsize,), (1,)).view(torch.uint8)
        for x, form in zip(parcel.tensors, parcel.forms, strict=True)
        if form.nbytes
    ]
    device.core_for(target).run(parcel.program(route), dict(enumerate(spans)))


def receive(route: Route, purpose: str) -> Parcel:
    take = functools.partial(channels.take, peer=route.sender, channel=route.channel, purpose=purpose)
    pickled, forms = pickle.loads(take(int(take(8).view(torch.int64))).numpy().tobytes())
    tensors = [
        take(form.nbytes).view(form.dtype).as_strided(form.shape, form.strides)
        if form.nbytes
        else torch.empty(form.shape, dtype=form.dtype, device="cpu")
        for form in forms
    ]
    return Parcel(pickled, forms, tensors)


class Transport(Protocol):
    """How a parcel reaches the pass `taker`."""

    def send(self, parcel: Parcel, taker: Pass, route: Route) -> None: ...

    def receive(self, taker: Pass, route: Route) -> Parcel: ...


class Processes(NamedTuple):
    target: Target

    def send(self, parcel: Parcel, taker: Pass, route: Route) -> None:
        send(parcel, route, self.target)

    def receive(self, taker: Pass, route: Route) -> Parcel:
        return receive(route, f"the input of {taker}")


class Local(dict[Pass, Parcel]):
    """Within one process. To another rank, as in an estimate, go only the forms of tensors."""

    def send(self, parcel: Parcel, taker: Pass, route: Route) -> None:
        self[taker] = parcel if route.sender == route.receiver else parcel._replace(tensors=[])

    def receive(self, taker: Pass, route: Route) -> Parcel:
        parcel = self.pop(taker)
        empty = (torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device="cpu") for x in parcel.forms)
        return parcel._replace(tensors=parcel.tensors or list(empty))
