"""int8 in a SavedModel: the product, the layers that take it, and what keeps it steady."""
