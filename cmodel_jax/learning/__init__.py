"""Fitting models to scenes, and choosing their parts."""
