"""Experiment configs. Each file has a `get_config` that returns a ConfigDict."""
