"""These need an API server, the schedulers and the operator, but no kubelet."""
