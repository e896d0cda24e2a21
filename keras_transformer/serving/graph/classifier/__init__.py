"""The signature of a model that reads ids and answers in one pass."""
