#!/bin/bash
# Pins a release: makes fixtures/NAME with that release's own binary and simulator.
#
#     fleetctl/tests/release/pin.sh NAME FOLDER
#
# FOLDER holds the release's fleetctl, gpu-sim and libgpu_sim.so. README.md says what is made.
set -euo pipefail

# The status file records its folder, so this name says nothing of the machine or its user.
readonly WORK=/tmp/fleetctl-pin
readonly NODES=(n1 n2 n3)
readonly NO_BOOT_ID=00000000-0000-0000-0000-000000000000
readonly FAR_FUTURE=2999-01-01T00:00:00Z

# Runs a command until it succeeds, for up to two minutes.
eventually() {
  for _ in $(seq 600); do
    if "$@" > /dev/null 2>&1; then return; fi
    sleep 0.2
  done
  echo "gave up waiting for: $*" >&2
  exit 1
}

# Whether the output of a fleetctl command, as JSON, satisfies a jq filter.
says() {
  local filter=$1
  shift
  { fleetctl "$@" --format json || true; } | jq -e "$filter"
}

# Runs a fleetctl command, whose exit status may be that of a finding.
judge() {
  fleetctl "$@" > /dev/null || [ $? -ge 10 ]
}

# Prints one line of JSON with a fleetctl command's arguments, exit status and output.
record() {
  local status=0
  fleetctl "$@" --format json > "$WORK/stdout" || status=$?
  jq -c --arg arguments "$*" --argjson status "$status" \
    '{arguments: $arguments, status: $status, stdout: .}' "$WORK/stdout"
}

# PostgreSQL refuses to run as root.
postgres() {
  local as_other=()
  if [ "$(id -u)" = 0 ]; then as_other=(setpriv --reuid=nobody --regid=nogroup --clear-groups); fi
  PGHOST=$WORK/postgres PGDATA=$WORK/postgres/data PGUSER=fleetctl "${as_other[@]}" "$@"
}

sql() {
  case $DATABASE in
    sqlite) sqlite3 "$HERE/store/fleet.db" "$1" ;;
    postgres) postgres psql --quiet --set=ON_ERROR_STOP=1 --command="$1" postgres ;;
  esac
}

# Takes the address to listen on. A socket for this machine's commands is always there too.
start_coordinator() {
  local database=()
  if [ "$DATABASE" = postgres ]; then
    database=(--database "postgres://fleetctl@localhost/postgres?host=$WORK/postgres")
  fi
  fleetctl coordinator --listen "$1" --data-dir "$HERE/store" "${database[@]}" \
    >> "$HERE/coordinator.log" 2>&1 &
  coordinator=$!
  eventually fleetctl runs
}

start_agent() {
  local node=$GPU_SIM_FLEET/node-$1
  GPU_SIM_NODE=$node fleetctl agent --name "$1" --label rack=r1 --state-dir "$HERE/$1" \
    --sysfs "$node/sys" --kernel-log "$HERE/$1.kmsg" --lock-dir "$node/locks" \
    --allow-jobs --job-user "$(id -un)" >> "$HERE/$1.log" 2>&1 &
  agents+=($!)
}

stop() {
  kill "$@"
  wait "$@"
}

log_xid() {
  echo "NVRM: Xid (PCI:0000:$2:00): $3" >> "$HERE/$1.kmsg"
}

# Sixty runs, in which one job fails wherever it runs.
table_of_outcomes() {
  echo run,job,node,gpu,outcome,error
  for run in $(seq 60); do
    if ((run % 3 == 0)); then
      echo "$run,render,n$((run % 2 + 1)),$((run / 2 % 2)),fail,CUDA out of memory"
    else
      echo "$run,train,n$((run % 2 + 1)),$((run / 2 % 2)),pass,"
    fi
  done
}

make_runs() {
  local burn_in=(burn-in --yes --seed 1 --duration 1s)
  judge "${burn_in[@]}" --nodes all --devices gpu --tests march,matmul,copy,peer
  judge "${burn_in[@]}" --nodes n2 --devices host --tests vote
  # shellcheck disable=SC2016 # The job's own shell expands the variable.
  judge reproduce --yes --nodes n1,n2 --suspect n2/gpu0 --max-trials 40 \
    -- sh -c 'test $FLEETCTL_DEVICE != n2/gpu0'
  judge "${burn_in[@]}" --nodes n3 --devices gpu --tests march
}

make_records() {
  table_of_outcomes | fleetctl analyze --import -
  log_xid n1 28 "48, pid=7, name=train, a double bit error"
  eventually says 'any(.findings[]; .code == "ecc-uncorrected")' report --latest
  fleetctl ack n1/gpu0 --reason "its time is over" --until 2s
  sleep 2
  silenced_until=$(fleetctl ack n2/gpu1 --reason "ticket 4711" --until 30d --format json |
    jq -r 'first(.. | .until? | strings)')

  fleetctl token --role operator --name ann --jobs --format json > "$HERE/token"
  FLEETCTL_TOKEN=$(jq -r .token "$HERE/token") fleetctl login \
    --ca-pin "$(jq -r .ca_pin "$HERE/token")" --credentials "$HERE/ann.pem" \
    --coordinator "$(grep -o '127\.0\.0\.1:[0-9]*' "$HERE/coordinator.log" | tail -1)"
  # A token that can still be used would drop out of the list when it expires.
  for id in $(fleetctl access --format json | jq -r '.tokens[].id'); do
    fleetctl revoke --token "$id"
  done
}

# Takes the CA's key out, and moves the end of the acknowledgement past any test's date.
edit_store() {
  sql "DELETE FROM authority"
  local dates="'$silenced_until', '$FAR_FUTURE'"
  case $DATABASE in
    sqlite)
      sql "UPDATE standings SET standing = CAST(replace(CAST(standing AS TEXT), $dates) AS BLOB)"
      ;;
    postgres)
      sql "UPDATE standings
           SET standing = convert_to(replace(convert_from(standing, 'UTF8'), $dates), 'UTF8')"
      ;;
  esac
}

save_store() {
  mkdir "$FIXTURES/$DATABASE"
  case $DATABASE in
    sqlite)
      sql "VACUUM INTO '$HERE/fleet.db'"
      gzip -9n < "$HERE/fleet.db" > "$FIXTURES/sqlite/fleet.db.gz"
      ;;
    postgres)
      # Comments name the server's build, and an older psql does not know \restrict.
      postgres pg_dump --no-owner postgres | grep -Ev '^(--|\\(un)?restrict )' |
        gzip -9n > "$FIXTURES/postgres/dump.sql.gz"
      ;;
  esac
}

record_store() {
  record nodes
  record runs
  for run in 1 2 3 4; do record report "$run"; done
  record report --latest
  record diff 1 4
  for card in n1/gpu0 n1/gpu1 n2/gpu0; do record history "$card"; done
  record analyze
  record access
}

make_store() {
  agents=()
  start_coordinator 127.0.0.1:0
  for node in "${NODES[@]}"; do
    touch "$HERE/$node.kmsg"
    start_agent "$node"
  done
  eventually says "map(select(.online)) | length == ${#NODES[@]}" nodes
  make_runs
  make_records
  stop "${agents[@]}"
  stop "$coordinator"

  edit_store
  save_store
  start_coordinator "$FLEETCTL_COORDINATOR"
  record_store > "$FIXTURES/$DATABASE/printed.jsonl"
}

# Copies an agent's files in the middle of a burn-in whose coordinator has gone away.
make_agent_files() {
  local state=$HERE/n1 saved=$FIXTURES/agent
  mkdir "$saved"
  agents=()
  start_agent n1
  eventually says '.verdict == "fail"' health --state-dir "$state"
  eventually says 'any(.online)' nodes
  fleetctl burn-in --yes --nodes n1 --devices gpu --tests matmul --duration 20s --detach
  eventually test -s "$state/load"
  sleep 2
  stop "$coordinator"
  log_xid n1 1a "79, pid=8, name=train, GPU has fallen off the bus"
  eventually grep -q "fallen off the bus" "$state/spool"
  sleep 2
  # An agent takes a load of its own boot for one that has ended, so the boot id has to go.
  LC_ALL=C sed "s/$(cat /proc/sys/kernel/random/boot_id)/$NO_BOOT_ID/" "$state/load" > "$saved/load"
  cp "$state/status" "$saved/status"
  stop "${agents[@]}"
  cp "$state/spool" "$saved/spool"
  chmod 644 "$saved"/*

  cd "$saved"
  for caller in nagios npd slurm; do
    record health --status-file status --for "$caller"
  done > printed.jsonl
}

# The part that runs inside the simulator, once for each database.
on_the_fleet() {
  readonly DATABASE=$1 HERE=$WORK/on-$1
  mkdir "$HERE"
  export FLEETCTL_COORDINATOR=unix:$HERE/store/socket
  trap 'jobs -p | xargs -r kill' EXIT
  make_store
  if [ "$DATABASE" = sqlite ]; then make_agent_files; else stop "$coordinator"; fi
}

main() {
  local script tests programs
  script=$(realpath "$0")
  tests=$(dirname "$script")
  programs=$(realpath "$2")
  readonly FIXTURES=$tests/fixtures/$1
  mkdir -p "$tests/fixtures"
  mkdir "$FIXTURES" "$WORK" "$WORK/postgres"
  if [ "$(id -u)" = 0 ]; then chown nobody "$WORK/postgres"; fi
  cd "$WORK"

  PATH=$PATH:$(printf '%s:' /usr/lib/postgresql/*/bin)/usr/bin
  trap 'postgres pg_ctl stop --silent; rm -r "$WORK"' EXIT
  postgres initdb --username=fleetctl --auth=trust --no-sync --encoding=UTF8 --locale=C > /dev/null
  postgres pg_ctl start --silent --log="$WORK/postgres/log" -o "-h '' -k $WORK/postgres"
  for database in sqlite postgres; do
    env -i PATH="$programs:$PATH" HOME="$WORK" TMPDIR="$WORK" FIXTURES="$FIXTURES" \
      "$programs/gpu-sim" exec "$tests/fleet.toml" n1 -- "$script" --on-the-fleet "$database"
  done

  # The tests make the same lists of today's binary, so they make the release's too.
  cd "$tests"
  FLEETCTL_PIN_RELEASE=$1 FLEETCTL_PIN_PROGRAM=$programs/fleetctl \
    "${CARGO:-cargo}" test -p fleetctl --test release interface::
}

case $#:${1:-} in
  2:--on-the-fleet) on_the_fleet "$2" ;;
  2:*) main "$@" ;;
  *)
    echo "usage: $0 NAME FOLDER" >&2
    exit 2
    ;;
esac
