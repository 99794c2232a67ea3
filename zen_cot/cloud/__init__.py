"""TPU slices, and the `gcloud` commands that manage them. Imports no JAX."""
