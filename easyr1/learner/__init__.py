"""Packing, sharding and the update."""
