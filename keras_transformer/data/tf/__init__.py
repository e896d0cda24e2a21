"""TensorFlow only: batches as `tf.data` datasets."""
