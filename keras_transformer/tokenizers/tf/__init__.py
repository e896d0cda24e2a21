"""TensorFlow only: each tokenizer as ops that TF Serving links."""
