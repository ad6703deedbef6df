apiVersion: v2
name: gpuslice
description: Share NVIDIA GPUs between pods
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
