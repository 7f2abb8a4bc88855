groups:
  - name: fleetctl
    rules:
      - alert: FleetctlHardwareFault
        expr: fleetctl_finding{cause="hardware", acknowledged="false", action!="retest"}
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.Hostname }}{{ with $labels.gpu }}/gpu{{ . }}{{ end }}{{ with $labels.port }}/{{ . }}{{ end }}: {{ $labels.code }}"
          description: "The action is {{ $labels.action }}. `fleetctl report --latest` has the evidence."
      - alert: FleetctlRetestNeeded
        expr: fleetctl_finding{cause="hardware", acknowledged="false", action="retest"}
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.Hostname }}{{ with $labels.gpu }}/gpu{{ . }}{{ end }}{{ with $labels.port }}/{{ . }}{{ end }}: {{ $labels.code }}"
          description: "One error that did not recur. Test again before you return anything."
      - alert: FleetctlFabricFault
        expr: count by (code, switch) (fleetctl_finding{code=~"uplink-faulty|fabric-faulty|fabric-slow", acknowledged="false"})
        labels:
          severity: critical
        annotations:
          summary: "{{ with $labels.switch }}Switch {{ . }}{{ else }}The network{{ end }}: {{ $labels.code }}"
          description: "No node is at fault. `fleetctl report --latest` has the evidence."
      - alert: FleetctlCannotTest
        expr: count by (code) (fleetctl_finding{cause!="hardware", code!~"uplink-faulty|fabric-faulty|fabric-slow|suite-not-passed|pass-too-old", acknowledged="false"})
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "Some of the fleet is untested or wrongly set up: {{ $labels.code }}"
      - alert: FleetctlTestsAreOld
        expr: count(time() - fleetctl_gpu_tested_timestamp_seconds > 90 * 86400)
        labels:
          severity: info
        annotations:
          summary: "{{ $value }} cards have had no burn-in for 90 days"
      # A few tests renew the time above, but not this one. To ask for more, match `suite` or `budget_seconds` too.
      - alert: FleetctlPassesAreOld
        expr: >-
          count(fleetctl_gpu_verdict{verdict="pass"} unless on (Hostname, gpu)
          (time() - fleetctl_gpu_passed_timestamp_seconds{every_test="true"} <= 30 * 86400))
        for: 1h
        labels:
          severity: info
        annotations:
          summary: "{{ $value }} cards have not passed every test of the quick suite in 30 days"
      - alert: FleetctlNotSignedOff
        expr: fleetctl_signed_off == 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "The fleet is not signed off{{ with $labels.suite }} for the suite {{ . }}{{ end }}"
      - alert: FleetctlPortTestsAreOld
        expr: count(time() - fleetctl_port_tested_timestamp_seconds > 90 * 86400)
        labels:
          severity: info
        annotations:
          summary: "{{ $value }} ports have had no burn-in for 90 days"
      - alert: FleetctlAgentsOffline
        expr: count(fleetctl_node_online == 0)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} agents are offline. `fleetctl nodes` lists them"
      - alert: FleetctlWebhookStuck
        expr: fleetctl_webhooks_waiting > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "The webhook takes no messages. The coordinator's log says why"
      - alert: FleetctlSilent
        expr: absent(time() - fleetctl_report_timestamp_seconds < 3600)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "No fresh figures come from fleetctl, so its other alerts cannot fire"
