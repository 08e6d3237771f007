"""Saving, resuming and exporting, and other trainers' formats."""
