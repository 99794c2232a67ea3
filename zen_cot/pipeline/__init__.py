"""Runs the stages of a config in a work directory: training, resuming and sweeps."""
