"""The built-in passes over blocks of instructions, one to a module."""
