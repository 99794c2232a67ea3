"""Memory estimates and lowering for a TPU slice."""
