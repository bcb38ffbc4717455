"""These need a real card."""
