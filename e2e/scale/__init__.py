"""Placement at scale, with a real API server and scheduler and nodes that are only objects."""
