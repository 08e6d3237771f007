"""What a step asks of a GPU, counted on meta tensors. docs/performance.md has the method."""
