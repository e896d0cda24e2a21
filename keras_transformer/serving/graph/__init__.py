"""TensorFlow only: the signatures that an export serves."""
