# Six notebooks that book nothing. Each sees a card of 20 GiB, and is parked in host memory when it has
# been idle for ten minutes, or when another pod needs the room.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: notebook
spec:
  replicas: 6
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: notebook}
  template:
    metadata:
      labels: {app: notebook}
      annotations:
        tranche.dev/gpu-memory: "0"
        tranche.dev/gpu-memory-limit: 20Gi
        tranche.dev/park-after: 10m
    spec:
      containers:
        - name: notebook
          image: ubuntu:24.04
          command: [sleep, infinity]
          resources:
            requests: {memory: 2Gi}
            # 4 GiB for the program, and 20 GiB for its GPU memory while it is parked.
            limits: {memory: 24Gi}
