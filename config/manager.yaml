apiVersion: v1
kind: Namespace
metadata:
  name: capve-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: capve-manager
  namespace: capve-system
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: capve-controller-manager
  namespace: capve-system
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: capve
  template:
    metadata:
      labels:
        app.kubernetes.io/name: capve
    spec:
      serviceAccountName: capve-manager
      terminationGracePeriodSeconds: 10
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: node-role.kubernetes.io/control-plane
          effect: NoSchedule
      containers:
        - name: manager
          # `make release IMAGE=...` puts the real one here.
          image: localhost/capve:dev
          args:
            - manager
            - --leader-elect
            - --health-addr=:9440
            - --diagnostics-address=:8443
            - --insecure-diagnostics=${CAPVE_INSECURE_DIAGNOSTICS:=false}
            - --log-level=${CAPVE_LOG_LEVEL:=info}
            - --log-format=${CAPVE_LOG_FORMAT:=text}
          ports:
            - name: health
              containerPort: 9440
            - name: metrics
              containerPort: 8443
          livenessProbe:
            httpGet:
              path: /healthz
              port: health
          readinessProbe:
            httpGet:
              path: /readyz
              port: health
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
