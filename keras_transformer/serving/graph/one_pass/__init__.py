"""The export of a model that answers in one pass: a classifier, a tagger or an encoder."""
