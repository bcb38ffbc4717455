"""These need the whole local cluster: kubelets, containerd and the agent."""
