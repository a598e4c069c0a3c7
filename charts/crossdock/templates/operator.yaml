{{- $name := include "crossdock.name" . -}}
{{- $rights := include "crossdock.rights" . | fromJson -}}
{{- $operator := .Values.operator -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "crossdock.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  replicas: {{ $operator.replicas }}
  selector:
    matchLabels: {{- include "crossdock.selector" . | nindent 6 }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels:
        {{- $ours := printf "%s\n%s" (include "crossdock.selector" .) (include "crossdock.labels" .) | fromYaml }}
        {{- merge $ours $operator.podLabels | toYaml | nindent 8 }}
      {{- with $operator.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") $operator.nodeSelector | toJson }}
      {{- range $key, $value := pick $operator "priorityClassName" "tolerations" "affinity" }}
      {{- with $value }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {{- include "crossdock.selector" . | nindent 14 }}
      containers:
        - name: operator
          image: {{ include "crossdock.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [crossdock-operator]
          args:
            - --name={{ $name }}
            - {{ printf "--agent=%s" (include "crossdock.agent" .) | quote }}
            {{- range .Values.watchNamespaces }}
            - --watch={{ . }}
            {{- end }}
            {{- range $rights.excluded }}
            - --exclude={{ . }}
            {{- end }}
            {{- if not $rights.templates }}
            - --no-templates
            {{- end }}
            {{- range dig "templates" "withhold" list .Values.AsMap }}
            - {{ printf "--withhold=%s" . | quote }}
            {{- end }}
            {{- if $rights.replace }}
            - --replace-on-dead-nodes
            {{- end }}
            {{- with $rights.secret }}
            - --tls-secret={{ . }}
            {{- end }}
            {{- if not $rights.publishes }}
            - --no-ca-bundle
            {{- end }}
            {{- if .Values.networkPolicy.enabled }}
            - {{ printf "--network-policy=%s" (omit .Values.networkPolicy "enabled" | toJson) | quote }}
            {{- end }}
          env:
            - {name: CROSSDOCK_LOG, value: "warn,crossdock={{ $operator.logLevel }}"}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: webhook, containerPort: 9443}
            - {name: coordinator, containerPort: 7464}
            - {name: metrics, containerPort: 9464}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
          lifecycle:
            # Answers webhooks until the API server has stopped sending them here.
            preStop: {sleep: {seconds: 3}}
          resources: {{- toYaml $operator.resources | nindent 12 }}
          securityContext:
            {{- include "crossdock.securityContext" . | nindent 12 }}
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "crossdock.labels" . | nindent 4 }}
    {{- include "crossdock.selector" . | nindent 4 }}
spec:
  selector: {{- include "crossdock.selector" . | nindent 4 }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook, appProtocol: https}
    - {name: metrics, port: 9464, targetPort: metrics, appProtocol: http}
---
# No selector: the leader writes its own address into this Service's EndpointSlice.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-coordinator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "crossdock.labels" . | nindent 4 }}
spec:
  ports:
    - {name: coordinator, port: 7464, appProtocol: tls}
{{- /* The operator makes its Lease. One that an earlier chart made stays, or the upgrade would delete it under the leader. */}}
{{- if dig "metadata" "annotations" "meta.helm.sh/release-name" "" (lookup "coordination.k8s.io/v1" "Lease" .Release.Namespace $name) }}
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  {{- include "crossdock.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
{{- end }}
{{- if and $operator.podDisruptionBudget (gt (int $operator.replicas) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "crossdock.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "crossdock.selector" . | nindent 6 }}
{{- end }}
