"""These need only Helm and promtool."""
