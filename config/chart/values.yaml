image: localhost/capve:dev
imagePullSecrets: []
# All but one stand by.
replicas: 1
logLevel: info
logFormat: text
# Serve the metrics over plain HTTP, to anyone.
insecureDiagnostics: false
# Further flags of `capve manager`.
extraArgs: []
# Each of these three replaces the components' own, unless it is empty.
resources: {}
nodeSelector: {}
tolerations: []

monitoring:
  # These two need the Prometheus Operator.
  podMonitor: false
  alerts: false
  # A ConfigMap that Grafana's sidecar finds.
  dashboard: false
  # For all three, such as the label that your Prometheus selects by.
  labels: {}
