"""Language models that generate tokens, with a KV cache on the device."""

AWS_MODULES: dict[str, dict[str, object]] = {}
