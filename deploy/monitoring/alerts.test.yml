rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: fleetctl_finding{Hostname="n02", gpu="1", code="memory-stuck-bit", cause="hardware", action="replace", acknowledged="false"}
        values: 1x30
      - series: fleetctl_finding{Hostname="n03", gpu="0", code="pcie-narrow", cause="hardware", action="reseat", acknowledged="true"}
        values: 1x30
      - series: fleetctl_report_timestamp_seconds
        values: 0x100
    alert_rule_test:
      - eval_time: 5m
        alertname: FleetctlHardwareFault
        exp_alerts:
          - exp_labels:
              { severity: critical, Hostname: n02, gpu: "1", code: memory-stuck-bit, cause: hardware, action: replace, acknowledged: "false" }
            exp_annotations:
              summary: "n02/gpu1: memory-stuck-bit"
              description: "The action is replace. `fleetctl report --latest` has the evidence."
      - eval_time: 30m
        alertname: FleetctlSilent
      - eval_time: 90m
        alertname: FleetctlSilent
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: "No fresh figures come from fleetctl, so its other alerts cannot fire"
  - interval: 1m
    input_series:
      - series: fleetctl_finding{Hostname="n04", port="mlx5_3", code="port-slow", cause="hardware", action="reseat", acknowledged="false"}
        values: 1x100
      - series: fleetctl_finding{switch="leaf2", code="uplink-faulty", cause="environment", action="diagnose", acknowledged="false"}
        values: 1x100
      - series: fleetctl_finding{Hostname="n01", port="mlx5_0", code="fabric-slow", cause="environment", action="diagnose", acknowledged="false"}
        values: 1x100
      - series: fleetctl_finding{Hostname="n02", port="mlx5_0", code="fabric-slow", cause="environment", action="diagnose", acknowledged="false"}
        values: 1x100
      - series: fleetctl_port_tested_timestamp_seconds{Hostname="n04", port="mlx5_3"}
        values: -8000000x100
      - series: fleetctl_port_tested_timestamp_seconds{Hostname="n04", port="mlx5_4"}
        values: 0x100
    alert_rule_test:
      - eval_time: 5m
        alertname: FleetctlHardwareFault
        exp_alerts:
          - exp_labels:
              { severity: critical, Hostname: n04, port: mlx5_3, code: port-slow, cause: hardware, action: reseat, acknowledged: "false" }
            exp_annotations:
              summary: "n04/mlx5_3: port-slow"
              description: "The action is reseat. `fleetctl report --latest` has the evidence."
      - eval_time: 5m
        alertname: FleetctlFabricFault
        exp_alerts:
          - exp_labels: { severity: critical, code: fabric-slow }
            exp_annotations:
              summary: "The network: fabric-slow"
              description: "No node is at fault. `fleetctl report --latest` has the evidence."
          - exp_labels: { severity: critical, switch: leaf2, code: uplink-faulty }
            exp_annotations:
              summary: "Switch leaf2: uplink-faulty"
              description: "No node is at fault. `fleetctl report --latest` has the evidence."
      - eval_time: 90m
        alertname: FleetctlCannotTest
      - eval_time: 5m
        alertname: FleetctlPortTestsAreOld
        exp_alerts:
          - exp_labels: { severity: info }
            exp_annotations:
              summary: "1 ports have had no burn-in for 90 days"
  - interval: 1m
    input_series:
      # gpu0 has a fresh pass. gpu1 has an old one and a fresh copy test. gpu2 has only the copy test.
      - series: fleetctl_gpu_verdict{Hostname="n01", gpu="0", verdict="pass"}
        values: 1x100
      - series: fleetctl_gpu_verdict{Hostname="n01", gpu="1", verdict="pass"}
        values: 1x100
      - series: fleetctl_gpu_verdict{Hostname="n01", gpu="2", verdict="pass"}
        values: 1x100
      - series: fleetctl_gpu_passed_timestamp_seconds{Hostname="n01", gpu="0", every_test="true"}
        values: 0x100
      - series: fleetctl_gpu_passed_timestamp_seconds{Hostname="n01", gpu="1", every_test="true"}
        values: -3000000x100
      - series: fleetctl_gpu_passed_timestamp_seconds{Hostname="n01", gpu="1", every_test="false"}
        values: 0x100
      - series: fleetctl_gpu_passed_timestamp_seconds{Hostname="n01", gpu="2", every_test="false"}
        values: 0x100
      - series: fleetctl_signed_off{suite="standard"}
        values: 0x100
      - series: fleetctl_finding{code="pass-too-old", cause="undetermined", action="retest", acknowledged="false"}
        values: 1x100
    alert_rule_test:
      - eval_time: 90m
        alertname: FleetctlPassesAreOld
        exp_alerts:
          - exp_labels: { severity: info }
            exp_annotations:
              summary: "2 cards have not passed every test of the quick suite in 30 days"
      - eval_time: 90m
        alertname: FleetctlNotSignedOff
        exp_alerts:
          - exp_labels: { severity: warning, suite: standard }
            exp_annotations:
              summary: "The fleet is not signed off for the suite standard"
      - eval_time: 90m
        alertname: FleetctlCannotTest
