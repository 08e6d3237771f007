"""Metrics, loggers and the report."""
