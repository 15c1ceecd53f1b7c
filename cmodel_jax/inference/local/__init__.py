"""Find where in a large field of points the sum over hypotheses is worth taking."""
