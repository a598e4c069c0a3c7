# gpus.yaml with Dynamic Resource Allocation, which needs Kubernetes 1.34 and NVIDIA's DRA driver.
# This has not run on such hardware.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: eight-gpus
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly: {deviceClassName: gpu.nvidia.com, allocationMode: ExactCount, count: 8}
---
apiVersion: crossdock.dev/v1alpha1
kind: CommunicatorGroup
metadata:
  name: gpus-dra
spec:
  groupKey: 402
  size: 16
  ranksPerPod: 8
  template:
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      resourceClaims:
        - {name: gpus, resourceClaimTemplateName: eight-gpus}
      containers:
        - name: main
          # Your own, with PyTorch, the crossdock wheel and train.py. Each rank takes the GPU LOCAL_RANK.
          image: example.com/your/training:latest
          command: [torchrun, train.py]
          resources:
            claims: [{name: gpus}]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
