"""The executor, which computes a program's values."""
