"""The export of a model that writes its answer token by token: a `Seq2Seq`."""
