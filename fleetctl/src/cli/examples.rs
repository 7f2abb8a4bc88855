//! The examples at the end of each verb's help and man page.

use clap::Command;

/// One example on each line, without the leading `fleetctl`. A test parses them all.
pub const EXAMPLES: &str = "\
burn-in
burn-in --nodes all
burn-in --nodes 'gpu[01-16]' --suite standard -o report.html -o results.xml
burn-in --retest latest
burn-in --ssh 'lab[1-4]'
triage job.log dmesg.txt
triage --nodes 'gpu[01-08]' --since 2h job.log
triage --nodes 'gpu[01-16]' --live
reproduce --suspect n02/gpu1 -- python train.py
reproduce --trial-nodes 8 --gpus 8 --slow -- torchrun train.py
record -o report.html -- python train.py
record --stall 10m --end-on-stall -- torchrun --nproc-per-node 8 train.py
analyze outcomes.csv -o rates.html
analyze --import --date-order day-first march.csv
history n02/gpu1
explain xid 79
nodes --nodes rack=r1
suites standard
runs --limit 5
report
report 12 -o report.html
report --fleet -o delivery.csv
report --fleet --format hostlist
diff 11 12
ack n02/gpu1 --reason 'ticket 4711' --until 14d
ack n02/gpu1 --undo
bundle n02/gpu1 --bug-report nvidia-bug-report.log.gz
watch --format jsonl
cancel latest
coordinator --web 127.0.0.1:7412 --max-kw-per rack=30
agent --coordinator head --label rack=r1
health --for npd
doctor
let-go --for 5m
quarantine --scheduler slurm --dry-run
epilog
token --role operator --name ann
login --coordinator head --token-file token.txt
access --format json
revoke --user ann
audit --limit 10
forget 'gpu[01-04]'
backup fleet-backup.db
backup --to-postgres postgres://fleetctl@db/fleet
schema
completions bash
man /usr/local/share/man/man1";

/// Puts a verb's examples before whatever else follows its help.
pub fn with_examples(verb: Command) -> Command {
    let mut text = String::from("Examples:\n");
    for example in EXAMPLES.lines() {
        if example.split(' ').next() == Some(verb.get_name()) {
            text += &format!("  fleetctl {example}\n");
        }
    }
    if let Some(rest) = verb.get_after_help() {
        text += &format!("\n{rest}");
    }
    verb.after_help(text)
}
