"""Which names of a module belong to the kernel language."""

from collections.abc import Mapping
from types import ModuleType


def exports(names: Mapping[str, object]) -> list[str]:
    """Star imports also bring what their modules had imported: helpers, types and constants from elsewhere."""

    def is_borrowed(name: str, value: object) -> bool:
        is_from_elsewhere = not str(getattr(value, "__module__", "")).startswith(str(__package__))
        return name.isupper() or (is_from_elsewhere and getattr(value, "__name__", None) == name)

    return sorted(
        name
        for name, value in names.items()
        if not (name.startswith("_") or isinstance(value, ModuleType) or is_borrowed(name, value))
    )
