apiVersion: v2
name: crossdock
description: Collective communication for Kubernetes pods, declared as CommunicatorGroups
type: application
version: 0.1.0
appVersion: 0.1.0
# For native sidecars, match conditions and ValidatingAdmissionPolicy.
kubeVersion: ">=1.30.0-0"
keywords: [collective-communication, all-to-all, gpu, operator]
