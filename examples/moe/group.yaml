# Four ranks in two pods. Each pod holds one copy of the experts, so tokens never leave it.
#   On one machine: crossdock run -f examples/moe/group.yaml -- python examples/moe/train.py README.md
#   On a cluster:   kubectl apply -f examples/moe/group.yaml, once the image below is your own
apiVersion: crossdock.dev/v1alpha1
kind: CommunicatorGroup
metadata:
  name: moe
spec:
  groupKey: 306
  size: 4
  ranksPerPod: 2
  groupAssignments: [[0, 1], [2, 3]]
  template:
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: main
          # It needs PyTorch, the crossdock wheel, this directory as /moe, and a text.
          image: example.com/your/moe:latest
          # For GPUs, add --device cuda, and a limit of 2 for nvidia.com/gpu.
          command: [torchrun, /moe/train.py, /moe/text.txt]
          env:
            # torch otherwise looks up the user's name, which an image may not have for this id.
            - {name: TORCHINDUCTOR_CACHE_DIR, value: /tmp/torchinductor}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
