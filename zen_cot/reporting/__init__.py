"""Confidence intervals, tables, plots and HTML pages."""
