# Four ranks in two pods, and two subgroups that each span both pods.
#   On one machine: crossdock run -f examples/experts.yaml   (the template is not used)
#   On a cluster:   kubectl apply -f examples/experts.yaml
apiVersion: crossdock.dev/v1alpha1
kind: CommunicatorGroup
metadata:
  name: experts
spec:
  groupKey: 104
  size: 4
  ranksPerPod: 2
  groupAssignments: [[2, 0], [1, 3]]
  template:
    spec:
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: main
          image: crossdock:0.1.0
          # A checked all-to-all. For your own program: [crossdock, run, --, python, job.py]
          command: [crossdock, run]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
