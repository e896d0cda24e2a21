"""The one seam where Keras's backends are told apart."""
