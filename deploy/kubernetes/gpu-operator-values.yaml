# Values for the GPU Operator's own chart. They let its pods start on a node that fleetctl has tainted.
# A list replaces the Operator's default, so each repeats that. Add any tolerations that you have set yourself.
daemonsets:
  tolerations:
    - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
    - { key: fleetctl/hold, operator: Exists, effect: NoSchedule }
    - { key: fleetctl/quarantine, operator: Exists, effect: NoSchedule }

# The Operator knows a GPU node by the labels that this worker gives it.
node-feature-discovery:
  worker:
    tolerations:
      - { key: node-role.kubernetes.io/control-plane, operator: Equal, value: "", effect: NoSchedule }
      - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      - { key: fleetctl/hold, operator: Exists, effect: NoSchedule }
      - { key: fleetctl/quarantine, operator: Exists, effect: NoSchedule }
