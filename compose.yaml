# docker compose --profile gpu up -d     a coordinator, and an agent for this machine's cards
# docker compose --profile demo up -d    a coordinator, and three simulated nodes with one bad card
x-build: &build
  context: .
  # The defaults are the Dockerfile's. Compose 1 would pass a variable that is not set as empty.
  args:
    BUILDER: ${BUILDER:-rust:1.95-bookworm}
    BASE: ${BASE:-debian:bookworm-slim}
    PREBUILT: ${PREBUILT:-}
    RDMA_PACKAGES: ${RDMA_PACKAGES-libibverbs1 ibverbs-providers}

x-service: &service
  image: ${FLEETCTL_IMAGE:-fleetctl}
  build: *build
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-agent: &agent
  <<: *service
  depends_on: [coordinator]
  environment:
    FLEETCTL_COORDINATOR: coordinator
    FLEETCTL_INVITATION: /var/lib/fleetctl-invitation

x-simulated: &simulated
  <<: *agent
  profiles: [demo]
  image: ${FLEETCTL_IMAGE:-fleetctl}-demo
  build:
    <<: *build
    target: demo

services:
  coordinator:
    <<: *service
    command: coordinator --invite agent=/var/lib/fleetctl-invitation
    environment:
      FLEETCTL_COORDINATOR: unix:/var/lib/fleetctl/data/socket
      NVIDIA_VISIBLE_DEVICES: void
    ports: ["${FLEETCTL_PUBLISH:-127.0.0.1:7411}:7411"]
    volumes: [store:/var/lib/fleetctl, invitation:/var/lib/fleetctl-invitation]

  agent:
    <<: *agent
    profiles: [gpu]
    command: agent
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu, compute, utility] }]
    volumes:
      - agent:/var/lib/fleetctl
      - invitation:/var/lib/fleetctl-invitation:ro
      - /run/lock/fleetctl:/run/lock/fleetctl
      - /etc/hostname:/etc/host-hostname:ro

  n01:
    <<: *simulated
    command: n01 -- fleetctl agent --coordinator coordinator --state-dir /var/lib/fleetctl/agent --label rack=r1
    volumes: [n01:/var/lib/fleetctl, invitation:/var/lib/fleetctl-invitation:ro]

  n02:
    <<: *simulated
    command: n02 -- fleetctl agent --coordinator coordinator --state-dir /var/lib/fleetctl/agent --label rack=r1
    volumes: [n02:/var/lib/fleetctl, invitation:/var/lib/fleetctl-invitation:ro]

  n03:
    <<: *simulated
    command: n03 -- fleetctl agent --coordinator coordinator --state-dir /var/lib/fleetctl/agent --label rack=r1
    volumes: [n03:/var/lib/fleetctl, invitation:/var/lib/fleetctl-invitation:ro]

volumes: { store: {}, invitation: {}, agent: {}, n01: {}, n02: {}, n03: {} }
