"""Annotations for the arguments of kernels. They have no effect."""


class tensor:
    def __class_getitem__(cls, shape: object) -> type:
        return cls


class mutable_tensor(tensor):
    """A tensor that the kernel writes to."""
