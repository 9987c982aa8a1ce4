"""One module per command, and `Model`."""
