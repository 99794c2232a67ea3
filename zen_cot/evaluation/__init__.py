"""Evaluation records, the rates computed from them, and results.json."""
