"""Each prints a figure beside its target, and fails when it is missed."""
