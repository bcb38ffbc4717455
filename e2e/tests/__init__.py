"""A folder is what its tests need, and a file is a feature."""
