"""Workers, in this process or on Ray."""
