"""One decoder, the three networks on it, and their files."""
