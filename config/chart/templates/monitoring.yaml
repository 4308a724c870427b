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
    - {port: health, honorLabels: true}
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
