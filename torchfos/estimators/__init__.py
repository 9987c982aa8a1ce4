"""Predictor blocks, penalized estimators, tuning and cross-validation."""
