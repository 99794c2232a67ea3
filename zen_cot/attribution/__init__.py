"""Step importance: the likelihood measure, Eq. 5's masked variants and estimators, and credit."""
