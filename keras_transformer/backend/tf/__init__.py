"""TensorFlow only: graph loops, and the twins of the portable kernels."""
