"""Checks of the source itself. They need nothing built."""
