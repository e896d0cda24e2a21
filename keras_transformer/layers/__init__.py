"""The paper's building blocks, on `keras.ops` alone."""

__all__: list[str] = []
