"""ProntoQA (Saparov and He 2023): deduction over a fictional ontology."""
