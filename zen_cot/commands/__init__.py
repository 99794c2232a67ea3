"""The public functions behind the command-line verbs."""
