"""The names of torch_xla that training scripts call. docs/training.md says what runs where."""
