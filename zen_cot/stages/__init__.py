"""The stages, and the experiment that runs them. ConfigDicts go no deeper than here."""
