# PyTorch DDP with two ranks, which Volcano schedules as a gang. Tranche's chart needs delivery: dra and
# pods.keepSchedulers: [volcano]. See docs/schedulers.md.
apiVersion: scheduling.volcano.sh/v1beta1
kind: PodGroup
metadata:
  name: ddp
spec:
  minMember: 2
  queue: default
---
apiVersion: batch/v1
kind: Job
metadata:
  name: ddp
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    metadata:
      annotations:
        scheduling.k8s.io/group-name: ddp
        tranche.dev/gpu-memory: 8Gi
        tranche.dev/apart: batch.kubernetes.io/job-name
    spec:
      schedulerName: volcano
      subdomain: ddp
      restartPolicy: OnFailure
      containers:
        - name: app
          image: pytorch/pytorch:2.11.0-cuda13.0-cudnn9-runtime
          command:
            - python
            - -c
            - |
              import os, torch, torch.distributed as dist
              rank = int(os.environ["JOB_COMPLETION_INDEX"])
              dist.init_process_group("nccl", "tcp://ddp-0.ddp:29500", rank=rank, world_size=2)
              model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).cuda())
              model(torch.randn(4, 8, device="cuda")).sum().backward()
              print(rank, model.module.weight.grad)
              dist.destroy_process_group()
---
apiVersion: v1
kind: Service
metadata:
  name: ddp
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: ddp}
