checks:
  nodeStartupTimeoutSeconds: 1800
  unhealthyNodeConditions:
    - {type: Ready, status: Unknown, timeoutSeconds: 300}
    - {type: Ready, status: "False", timeoutSeconds: 600}
remediation:
  triggerIf:
    unhealthyLessThanOrEqualTo: 50%
