"""Annotations for the arguments of kernels. They have no effect."""


class tensor:
    def __class_getitem__(cls, shape: object) -> type:
        return cls
