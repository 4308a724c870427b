groups:
  - name: capve
    rules:
      - alert: CapveHasNoLeader
        expr: absent(capve_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No CAPVE manager is acting, so no machine is made or replaced. Check its Pods.
      - alert: CapveProxmoxUnanswered
        expr: >-
          sum(rate(capve_proxmox_requests_total{code="unanswered"}[5m]))
          / sum(rate(capve_proxmox_requests_total[5m])) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over a fifth of the requests to Proxmox get no answer. Check its nodes and the network.
      - alert: CapveReconcilesFail
        expr: sum by (kind) (rate(capve_reconciles_total{result="error"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Calls to Kubernetes for {{ $labels.kind }} objects keep failing. Read the manager's log.
      - alert: CapveObjectsHaveFaults
        expr: max by (namespace, kind, reason) (capve_faulty_objects{reason!~"ControlPlaneStacked|RuleBroken"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A {{ $labels.kind }} in {{ $labels.namespace }} reports {{ $labels.reason }}. Its conditions have the remedy.
      - alert: CapveMachinesStuck
        expr: max by (namespace, cluster, state) (capve_machines{state=~"provisioning|deleting"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.cluster }} has had machines {{ $labels.state }} for an hour."
      - alert: CapveVMAwaitsRestart
        expr: max by (namespace, name) (capve_vm_sync{state="PendingRestart"}) == 1
        for: 1d
        labels: {severity: info}
        annotations:
          summary: Changes to the ProxmoxVM {{ $labels.namespace }}/{{ $labels.name }} have waited a day for a restart.
      - alert: CapveOrphans
        expr: max by (kind) (capve_orphans) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Proxmox has a {{ $labels.kind }} of this installation that no object names. The manager's log has its name.
      - alert: CapveVMsMisplaced
        expr: max by (namespace, cluster) (capve_misplaced_vms) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Control plane machines in {{ $labels.namespace }} share a Proxmox node, or a required rule is broken. Run `capve rebalance`.
