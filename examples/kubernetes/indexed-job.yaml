# Your own Indexed Job joins a group by its pods' label. The completion index is the pod's index.
apiVersion: crossdock.dev/v1alpha1
kind: CommunicatorGroup
metadata:
  name: shuffle
spec:
  groupKey: 201
  size: 2
---
apiVersion: batch/v1
kind: Job
metadata:
  name: shuffle
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    metadata:
      labels: {crossdock.dev/group: shuffle}
    spec:
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: main
          image: crossdock:0.1.0
          command: [crossdock, run]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
