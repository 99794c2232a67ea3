"""The step verifier for free text and LaTeX. `labels.verify_chain` is the entry point."""
