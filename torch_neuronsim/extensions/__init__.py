"""Plugins: the hook specs, discovery, and the assembly of a toolchain from what the plugins supply."""
