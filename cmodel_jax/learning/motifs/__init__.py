"""Learn what recurs in one long recording or one large field of points."""
