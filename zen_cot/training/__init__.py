"""The update, checkpoints, metrics and the one loop. Knows no stage."""
