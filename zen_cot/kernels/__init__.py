"""Array operations tuned for speed or memory: matmul, attention and log-probabilities."""
