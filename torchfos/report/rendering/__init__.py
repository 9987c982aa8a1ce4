"""Static and interactive rendering of surfaces."""
