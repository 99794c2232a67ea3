"""The `Task` interface and the built-in tasks. No module here imports JAX."""
