"""The ops that run on the device, a module for each family. Any other op is decomposed into these."""

import importlib
import pkgutil

from .registry import LOWERINGS

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_family.name}", __name__)

__all__ = ["LOWERINGS"]
