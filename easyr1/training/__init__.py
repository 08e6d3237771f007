"""The loop, with sampling, validation and saving."""
