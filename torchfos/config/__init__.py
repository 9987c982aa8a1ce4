"""The study schemas and the YAML loader."""
