"""The instruction set, one module for each engine."""
