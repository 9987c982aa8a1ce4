"""Outcomes, designs, folds, permutations, metrics and tests. It knows no classifier."""
