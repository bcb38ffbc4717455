# Every GPU framework in this pod uses the shared allocator, with no change to the program or its image.
# See docs/allocator.md.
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
