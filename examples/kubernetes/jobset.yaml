# Needs JobSet. Pods are numbered across the replicated jobs: the leader is 0, the workers are 1 and 2.
apiVersion: crossdock.dev/v1alpha1
kind: CommunicatorGroup
metadata:
  name: staged
spec:
  groupKey: 203
  size: 3
---
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: staged
spec:
  replicatedJobs:
    - name: leader
      replicas: 1
      template:
        spec:
          completions: 1
          parallelism: 1
          template:
            metadata:
              labels: {crossdock.dev/group: staged}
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
    - name: workers
      replicas: 2
      template:
        spec:
          completions: 1
          parallelism: 1
          template:
            metadata:
              labels: {crossdock.dev/group: staged}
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
