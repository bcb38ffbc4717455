# The containers decode and infer share one pool, which is a quarter of a card. The container encode has
# a pool of 2 GiB to itself.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pipeline
spec:
  selector:
    matchLabels: {app: pipeline}
  template:
    metadata:
      labels: {app: pipeline}
      annotations:
        tranche.dev/gpu-memory: 25%
        tranche.dev/containers: decode, infer
        gpu-memory.tranche.dev/encode: 2Gi
    spec:
      containers:
        - {name: decode, image: "ubuntu:24.04", command: [sleep, infinity]}
        - {name: infer, image: "ubuntu:24.04", command: [sleep, infinity]}
        - {name: encode, image: "ubuntu:24.04", command: [sleep, infinity]}
