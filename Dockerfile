# One image for agent, coordinator and client. The NVIDIA container runtime brings the driver's libraries.
ARG BUILDER=rust:1.95-bookworm
ARG BASE=debian:bookworm-slim

FROM ${BUILDER} AS build
# A folder of the context that holds fleetctl, gpu-sim and libgpu_sim.so. With one, the builder needs no Rust.
ARG PREBUILT=""
WORKDIR /src
COPY . .
RUN from="${PREBUILT:-target/release}" \
    && { [ -n "$PREBUILT" ] || cargo build --release --locked --package fleetctl --package gpu-sim; } \
    && install -D -t /out/usr/local/bin "$from/fleetctl" \
    && install -D -m 644 -t /out/etc/ssl/certs /etc/ssl/certs/ca-certificates.crt \
    && install -D -t /simulator "$from/gpu-sim" "$from/libgpu_sim.so"

FROM ${BASE} AS runtime
# The test of InfiniBand and RoCE loads these. A base without apt has to bring its own.
ARG RDMA_PACKAGES="libibverbs1 ibverbs-providers"
RUN if [ -n "$RDMA_PACKAGES" ] && command -v apt-get > /dev/null; then \
        apt-get update -qq \
        && apt-get install -qq -y --no-install-recommends $RDMA_PACKAGES \
        && rm -rf /var/lib/apt/lists/*; \
    fi
COPY --from=build /out /
RUN echo 'fleetctl:x:65532:65532::/var/lib/fleetctl:/usr/sbin/nologin' >> /etc/passwd \
    && echo 'fleetctl:x:65532:' >> /etc/group \
    && install -d -o 65532 -g 65532 -m 700 /var/lib/fleetctl /var/lib/fleetctl-invitation \
    && install -d -m 1777 /run/lock/fleetctl
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    HOME=/var/lib/fleetctl \
    FLEETCTL_DATA_DIR=/var/lib/fleetctl/data \
    FLEETCTL_STATE_DIR=/var/lib/fleetctl/agent
USER 65532:65532
WORKDIR /var/lib/fleetctl
EXPOSE 7411
HEALTHCHECK --interval=15s --timeout=5s --start-period=2m CMD ["fleetctl", "health", "--for", "container"]
ENTRYPOINT ["fleetctl"]
CMD ["--help"]

FROM runtime AS demo
COPY --from=build /simulator /usr/local/bin/
COPY gpu-sim/fleets/demo.toml /usr/local/share/
ENTRYPOINT ["gpu-sim", "exec", "/usr/local/share/demo.toml"]

# The last stage is the one that is built by default.
FROM runtime
