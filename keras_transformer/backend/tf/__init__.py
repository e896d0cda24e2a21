"""TensorFlow only: graph loops, and the tuned twins of the portable kernels."""
