"""The embedded task: generated word problems and their exact verifier."""
