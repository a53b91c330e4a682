"""The ways in: `torch.compile`, a call of a kernel, and a run without values."""
