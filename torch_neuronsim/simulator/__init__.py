"""Runs programs: `execute` for their values, and `timing` for their time. Both see only instructions."""
