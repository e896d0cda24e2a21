"""Public T5, BART and Marian checkpoints, read onto this package's own layers."""

__all__: list[str] = []
