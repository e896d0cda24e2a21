"""The Transformer for Keras 3 and TensorFlow, from layers to TF Serving."""
