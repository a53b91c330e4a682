"""`nl.NKIObject`, the base of the classes that kernels use."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple


class _Field(NamedTuple):
    default: Any = None
    factory: Callable[[], Any] | None = None
    positional: bool = True


class NKIObject:
    """A base for a kernel's configuration. Its attributes are constants, or tensors.

    With or without `@dataclass`, a subclass that has no initialiser gets one. It takes the fields by position or
    name, gives None to one that has no default, and calls `__post_init__`. A field needs no annotation.
    """

    def __init__(self, **kwargs: Any) -> None:
        vars(self).update(kwargs)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__init__ is NKIObject.__init__ or (
            "__init__" not in vars(cls) and hasattr(cls.__init__, "fields")
        ):
            # `dataclass` keeps an initialiser that the class already has.
            cls.__init__ = _initializer(_fields(cls))  # type: ignore[method-assign]


def _fields(cls: type) -> dict[str, _Field]:
    """Those of its bases, then those with an annotation, then the rest."""
    fields: dict[str, _Field] = {}
    for base in reversed(cls.__bases__):
        fields |= {name: _field(x) for name, x in getattr(base, "__dataclass_fields__", {}).items()}
        fields |= getattr(vars(base).get("__init__"), "fields", {})
    annotations = inspect.get_annotations(cls)
    attributes = [x for x, value in vars(cls).items() if x[0] != "_" and not hasattr(value, "__get__")]
    for name in (*annotations, *attributes):
        value = vars(cls).get(name, getattr(cls, name, None))
        if "ClassVar" not in str(annotations.get(name)) and not isinstance(value, property):
            fields[name] = _field(None if inspect.ismemberdescriptor(value) else value)
    return fields


def _field(value: Any) -> _Field:
    if not isinstance(value, dataclasses.Field):
        return _Field(value)
    default, factory = (
        None if x is dataclasses.MISSING else x for x in (value.default, value.default_factory)
    )
    return _Field(default, factory, value.init and value.kw_only is not True)


def _initializer(fields: dict[str, _Field]) -> Callable[..., None]:
    """Dynamo traces it, so it keeps to plain Python."""
    order = [name for name, field in fields.items() if field.positional]

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        kind = type(self)
        if len(args) > len(order) or any(name in kwargs for name in order[: len(args)]):
            raise TypeError(f"{kind.__name__} takes each of {order} once, and is given too many values")
        given = dict(zip(order, args, strict=False)) | kwargs
        for name, field in fields.items():
            value = given.pop(name) if name in given else field.factory() if field.factory else field.default
            # The class may be frozen.
            object.__setattr__(self, name, value)
        for name, value in given.items():
            if hasattr(kind, "__dataclass_fields__"):
                raise TypeError(f"{kind.__name__} has no field {name}; its fields are {list(fields)}")
            object.__setattr__(self, name, value)
        if hasattr(kind, "__post_init__"):
            self.__post_init__()

    __init__.fields = fields  # type: ignore[attr-defined]
    return __init__
