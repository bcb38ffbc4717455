# Three vLLM servers, each with a third of a card. Replicas go to different nodes or cards where they can,
# and share a card where they cannot.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: model-servers
spec:
  replicas: 3
  selector:
    matchLabels: {app: model-servers}
  template:
    metadata:
      labels: {app: model-servers}
      annotations:
        tranche.dev/gpu-memory: 33%
        tranche.dev/policy: pack
    spec:
      containers:
        - name: app
          image: vllm/vllm-openai:v0.11.0
          # The utilization is a fraction of the share, not of the card. 0.85 leaves 1 GiB for the CUDA
          # context in any share of 7 GiB or more.
          args: [--model=Qwen/Qwen2.5-0.5B-Instruct, --gpu-memory-utilization=0.85]
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {port: http, path: /health}
---
apiVersion: v1
kind: Service
metadata:
  name: model-servers
spec:
  selector: {app: model-servers}
  ports:
    - {port: 80, targetPort: http}
