"""The trainer, its optimizer and its checkpoints, over ranks that are processes."""

AWS_MODULES: dict[str, dict[str, object]] = {}
