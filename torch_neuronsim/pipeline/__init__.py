"""Pipeline parallelism."""

AWS_MODULES: dict[str, dict[str, object]] = {}
