"""GRPO, with the steps that a plugin changes."""
