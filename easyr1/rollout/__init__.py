"""The engine protocol and its engines."""
