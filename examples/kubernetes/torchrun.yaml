# torchrun needs no flags: the PET_* variables give it the pods, the ranks and the master's address.
# Use your own image, with PyTorch, the crossdock wheel and train.py.
apiVersion: crossdock.dev/v1alpha1
kind: CommunicatorGroup
metadata:
  name: training
spec:
  groupKey: 205
  size: 4
  ranksPerPod: 2
  template:
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: main
          image: example.com/your/training:latest
          command: [torchrun, train.py]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
