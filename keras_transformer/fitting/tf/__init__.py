"""TensorFlow only: the steps of each replica, and the tuned training step."""
