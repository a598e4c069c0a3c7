# A long-lived group, which runs a benchmark until you delete it. The ordinal is the pod's index.
apiVersion: crossdock.dev/v1alpha1
kind: CommunicatorGroup
metadata:
  name: serving
spec:
  groupKey: 202
  size: 2
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: serving
spec:
  replicas: 2
  serviceName: serving
  # Ranks wait for one another, so no pod may wait for an earlier one to be ready.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {crossdock.dev/group: serving}
  template:
    metadata:
      labels: {crossdock.dev/group: serving}
    spec:
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: main
          image: crossdock:0.1.0
          command: [crossdock, run, --, crossdock, bench, --sizes, 1Mi, --seconds, "3600"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
