"""The names of torch_xla that training scripts call."""

AWS_MODULES: dict[str, dict[str, object]] = {}
