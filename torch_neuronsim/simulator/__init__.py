"""Runs programs: `core` for their values, `timeline` for their time. Both see only instructions."""
