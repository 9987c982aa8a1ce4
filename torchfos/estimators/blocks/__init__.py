"""Kinds of predictor: each gives Gram matrices and maps dual weights to a direction."""
