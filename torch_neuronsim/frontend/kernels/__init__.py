"""A user's kernel, as a program of its own or as an op in a graph."""
