"""Runs plans: binds kernels to the sizes of a call, and hands the programs to the simulator."""
