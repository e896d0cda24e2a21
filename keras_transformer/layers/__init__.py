"""The paper's building blocks, on `keras.ops` alone."""
