image:
  # No image is published: build the Dockerfile, and push it where your nodes can pull it.
  repository: fleetctl
  tag: latest
  pullPolicy: IfNotPresent
  pullSecrets: []

coordinator:
  # More flags, such as --max-kw=500.
  args: []
  env: []
  # A Secret whose key `url` is postgres://... With none, the store is SQLite on a volume.
  databaseSecret: ""
  # A second one stands by. It needs PostgreSQL.
  replicas: 1
  storage: { size: 20Gi, className: "" }
  # A Secret whose key `url` is the webhook's.
  webhookSecret: ""
  # The pages and /metrics, on port 7412.
  web: false
  # off, dry-run or on.
  quarantine: "off"
  maxQuarantinedPercent: 10
  resources:
    requests: { cpu: 100m, memory: 256Mi }
  nodeSelector: {}
  tolerations: []

agent:
  args: []
  env: []
  # Empty where the NVIDIA runtime is the default one.
  runtimeClassName: nvidia
  nodeSelector: { nvidia.com/gpu.present: "true" }
  # A node that is closed to jobs is the very one to test, so it bears any taint of this effect.
  tolerations: [{ operator: Exists, effect: NoSchedule }]
  # A limit on memory is also one on how much of the host's is tested.
  resources:
    requests: { cpu: 50m, memory: 256Mi }
  # As root and privileged, it reads /dev/kmsg, and is given cards where the runtime ignores NVIDIA_VISIBLE_DEVICES.
  # It can then use RDMA too.
  privileged: false
  # Names the process that held each card.
  hostPID: false
  # The test of the network needs it, to see the node's own ports.
  hostNetwork: false
  # The only TCP ports on which that test may listen, such as 7420-7483.
  listenPorts: ""

burnIn:
  # Such as "0 3 * * 0". With none, there is no CronJob.
  schedule: ""
  args: [--nodes=all, --max-parallel=4]
