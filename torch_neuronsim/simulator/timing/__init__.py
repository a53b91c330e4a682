"""The timing model, which predicts a program's time."""
