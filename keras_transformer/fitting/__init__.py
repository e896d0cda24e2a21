"""What `model.fit` needs to be exact per token, on any number of devices."""
