"""Public T5, BART and Marian checkpoints, read onto this package's own layers."""
