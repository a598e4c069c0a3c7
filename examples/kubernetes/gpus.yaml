# Two pods of eight GPUs, one rank to a GPU, from NVIDIA's device plugin. This has not run on such hardware.
# A node's GPUs go to one pod, since GPUs in different pods get no NVLink between them.
apiVersion: crossdock.dev/v1alpha1
kind: CommunicatorGroup
metadata:
  name: gpus
spec:
  groupKey: 401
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
      containers:
        - name: main
          # Your own, with PyTorch, the crossdock wheel and train.py. Each rank takes the GPU LOCAL_RANK.
          image: example.com/your/training:latest
          command: [torchrun, train.py]
          resources:
            limits: {nvidia.com/gpu: 8}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
