# For `promtool test rules`: each alert fires for its cause, and none for a sound manager.
rule_files: [../../config/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'capve_leader{pod="a"}', values: 1x1500}
      - {series: 'capve_leader{pod="b"}', values: 0x1500}
      - {series: 'capve_proxmox_requests_total{code="2xx"}', values: 0+20x1500}
      - {series: 'capve_proxmox_requests_total{code="unanswered"}', values: 0+1x1500}
      - {series: 'capve_reconciles_total{kind="K",result="conflict"}', values: 0+1x1500}
      - {series: 'capve_machines{namespace="n",cluster="c",state="running"}', values: 3x1500}
      - {series: 'capve_vm_sync{namespace="n",name="a",state="PendingRestart"}', values: 0x1500}
      - {series: 'capve_orphans{kind="vm"}', values: 0x1500}
      - {series: 'capve_misplaced_vms{namespace="n",cluster="c"}', values: 0x1500}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 25h, exp_samples: []}
  - interval: 1m
    input_series:
      - {series: capve_leader, values: 0x1500}
      - {series: 'capve_proxmox_requests_total{code="unanswered"}', values: 0+1x1500}
      - {series: 'capve_reconciles_total{kind="K",result="error"}', values: 0+1x1500}
      - {series: 'capve_faulty_objects{namespace="n",kind="K",reason="R"}', values: 1x1500}
      - {series: 'capve_machines{namespace="n",cluster="c",state="deleting"}', values: 1x1500}
      - {series: 'capve_vm_sync{namespace="n",name="a",state="PendingRestart"}', values: 1x1500}
      - {series: 'capve_orphans{kind="vm"}', values: 1x1500}
      - {series: 'capve_misplaced_vms{namespace="n",cluster="c"}', values: 2x1500}
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 25h
        exp_samples: [{labels: "{}", value: 8}]
