"""Parsers of file formats. `rows.read_rows` selects one by the file's suffix."""
