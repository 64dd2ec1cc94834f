apiVersion: v2
name: farstep
description: Servers that hold a model's optimizer state and run its updates
type: application
version: 0.1.0
appVersion: "0.1.0"
# For gRPC probes.
kubeVersion: ">=1.27.0-0"
