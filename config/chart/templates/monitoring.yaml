{{- with .Values.monitoring }}
{{- $metadata := dict "name" "capve" "namespace" $.Release.Namespace "labels" .labels }}
{{- if .podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ toJson $metadata }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: capve
  podMetricsEndpoints:
    # A series' `namespace` is that of its object, and not the manager's.
    - port: metrics
      honorLabels: true
      {{- if ne (toString $.Values.insecureDiagnostics) "true" }}
      scheme: https
      # The manager signs its own certificate, so the token is one that can only read metrics.
      tlsConfig: {insecureSkipVerify: true}
      authorization:
        credentials: {name: capve-metrics-reader, key: token}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: capve-metrics-reader, namespace: {{ quote $.Release.Namespace }} }
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: capve-metrics-reader
  namespace: {{ quote $.Release.Namespace }}
  annotations: {kubernetes.io/service-account.name: capve-metrics-reader}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: capve-metrics-reader}
rules:
  - {nonResourceURLs: [/metrics], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: capve-metrics-reader}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: capve-metrics-reader}
subjects:
  - {kind: ServiceAccount, name: capve-metrics-reader, namespace: {{ quote $.Release.Namespace }} }
      {{- end }}
{{- end }}
{{- if .alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ toJson $metadata }}
spec: {{ $.Files.Get "monitoring/alerts.yaml" | fromYaml | toJson }}
{{- end }}
{{- if .dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{ toJson (merge (dict "labels" (dict "grafana_dashboard" "1")) $metadata) }}
data:
  capve.json: {{ $.Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
{{- end }}
