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
  # Any percentage but 0 allows one node.
  maxQuarantinedPercent: 10
  # Such as 5m. A reimaged node may then join again by itself, once its name has been offline for that long.
  rejoinAfter: ""
  resources:
    requests: { cpu: 100m, memory: 256Mi }
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""
  podAnnotations: {}
  # Such as a ConfigMap with a suite file.
  volumes: []
  volumeMounts: []

# The coordinator tests idle nodes in turn, and gives way to pods that wait for GPUs.
rolling:
  # quick, standard, soak, or a file in coordinator.volumes. With none, there are no rolling tests.
  suite: ""
  # How often each node is tested.
  every: 7d
  # How many nodes at once.
  parallel: 1
  # When tests may run, such as "22:00-06:00 Europe/Paris". With none, at any time.
  hours: ""
  # Which nodes, such as "gpu[01-16]". With none, all.
  nodes: ""
  # Each device's time budget, in place of the suite's.
  duration: ""
  # Such as "gpu". With none, the GPUs and the host.
  devices: ""
  # Such as 7d. A node that is overdue by that long is closed to new pods, and tested when its own have ended.
  insist: ""

agent:
  args: []
  env: []
  # How the agent is given the cards: by NVIDIA's container `runtime`, by the GPU Operator's `nri` plugin,
  # or by a `dra` claim with admin access.
  gpuAccess: runtime
  # For `runtime`. Empty where the NVIDIA runtime is the default one.
  runtimeClassName: nvidia
  nodeSelector: { nvidia.com/gpu.present: "true" }
  # The agent keeps the cards open, so it leaves a node while the GPU Operator changes its driver or its MIG layout.
  leaveForUpgrades: true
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
  priorityClassName: ""
  podAnnotations: {}
  # Such as the folder of a driver that the runtime does not mount.
  volumes: []
  volumeMounts: []

burnIn:
  # Such as "0 3 * * 0". With none, there is no CronJob.
  schedule: ""
  args: [--nodes=all, --max-parallel=4]
  # It waits for busy nodes, and gives way to pods. With false, a busy node fails the job.
  # A run that tests the network, or has --share-node, never waits.
  whenIdle: true
  # How long it waits: 24h with none. The next job does not start until this one has ended.
  maxWait: ""
