"""The local cluster and its clients."""
