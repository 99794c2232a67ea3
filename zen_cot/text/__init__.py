"""Problems, chains, the scratchpad format and tokens. No JAX."""
