# Every framework in this pod draws on one pool, with no change to its program or image.
apiVersion: v1
kind: Pod
metadata:
  name: shared-allocator
  annotations:
    tranche.dev/gpu-memory: 8Gi
    tranche.dev/allocator: shared
spec:
  restartPolicy: Never
  containers:
    - name: app
      image: pytorch/pytorch:2.11.0-cuda13.0-cudnn9-runtime
      command:
        - python
        - -c
        - |
          import torch, tranche
          torch.ones(2**30, device="cuda")
          print(tranche.stats())
