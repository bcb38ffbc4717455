# A pod that is limited to 4 GiB of GPU memory. In its log, nvidia-smi shows a card of that size.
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
