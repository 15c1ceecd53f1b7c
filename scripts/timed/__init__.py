"""What `timing.py` times."""
