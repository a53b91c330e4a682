"""Runs plans on the simulator, keeps the record of HBM, and tells profiles what happened."""

from .. import distributed  # noqa: F401  (It supplies the fabric of a process under torchrun.)
