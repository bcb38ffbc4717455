apiVersion: v2
name: tranche
description: Shares the memory of NVIDIA GPUs among pods, under hard limits
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.34.0-0"
keywords: [gpu, nvidia, memory, quota, scheduling]
annotations:
  artifacthub.io/license: Apache-2.0
