"""The sum over hypotheses: log-potentials in; evidence and the best hypothesis out."""
