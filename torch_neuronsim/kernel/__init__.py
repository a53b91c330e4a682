"""Turns a kernel's Python into blocks of instructions, and checks them."""
