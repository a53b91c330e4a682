"""The NeuronCore as data: targets, dtypes, memories, instructions and programs."""
