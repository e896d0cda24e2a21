"""Export to LiteRT, the interpreter that runs models on phones and other small devices."""
