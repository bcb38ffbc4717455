# A pod that sees a card of 4 GiB.
apiVersion: v1
kind: Pod
metadata:
  name: four-gibibytes
  annotations:
    tranche.dev/gpu-memory: 4Gi
spec:
  restartPolicy: Never
  containers:
    - name: app
      image: ubuntu:24.04
      command: [nvidia-smi]
