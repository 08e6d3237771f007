"""Building blocks for methods. Methods share these, and never import each other."""
