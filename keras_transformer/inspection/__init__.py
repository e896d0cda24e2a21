"""Shows where a model attends: weights, word alignments and heat maps."""
