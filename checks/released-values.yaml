# The chart's values in release 273544e. `helm upgrade --reuse-values` gives today's templates only these.
image:
  repository: fleetctl
  tag: latest
  pullPolicy: IfNotPresent
  pullSecrets: []

coordinator:
  args: []
  env: []
  databaseSecret: ""
  replicas: 1
  storage: { size: 20Gi, className: "" }
  webhookSecret: ""
  web: false
  quarantine: "off"
  maxQuarantinedPercent: 10
  resources:
    requests: { cpu: 100m, memory: 256Mi }
  nodeSelector: {}
  tolerations: []

agent:
  args: []
  env: []
  runtimeClassName: nvidia
  nodeSelector: { nvidia.com/gpu.present: "true" }
  tolerations: [{ operator: Exists, effect: NoSchedule }]
  resources:
    requests: { cpu: 50m, memory: 256Mi }
  privileged: false
  hostPID: false

burnIn:
  schedule: ""
  args: [--nodes=all, --max-parallel=4]
