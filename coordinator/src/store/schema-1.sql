CREATE TABLE leader (epoch BIGINT NOT NULL);
INSERT INTO leader VALUES (0);

CREATE TABLE nodes (name TEXT PRIMARY KEY, last_seen_ms BIGINT NOT NULL, inventory BLOB NOT NULL);
CREATE TABLE runs (id BIGINT PRIMARY KEY, ended_ms BIGINT, run BLOB NOT NULL);
CREATE TABLE run_nodes (
    run_id BIGINT NOT NULL REFERENCES runs (id), node TEXT NOT NULL, inventory BLOB NOT NULL,
    PRIMARY KEY (run_id, node));
CREATE TABLE tasks (
    id TEXT PRIMARY KEY, run_id BIGINT NOT NULL REFERENCES runs (id), number BIGINT NOT NULL,
    node TEXT NOT NULL, device_uuid TEXT, agent_start_id TEXT NOT NULL, issued_ms BIGINT NOT NULL,
    task BLOB NOT NULL, UNIQUE (run_id, node, number));
CREATE TABLE events (
    id BIGINT PRIMARY KEY, source TEXT NOT NULL, sequence BIGINT NOT NULL, node TEXT NOT NULL,
    task_id TEXT, kind TEXT NOT NULL, received_ms BIGINT NOT NULL, observation BLOB NOT NULL,
    UNIQUE (node, source, sequence));
CREATE INDEX events_of_task ON events (task_id, id);
CREATE INDEX events_of_watch ON events (node, kind, received_ms) WHERE task_id IS NULL;

CREATE TABLE outcomes (id TEXT PRIMARY KEY, number BIGINT NOT NULL UNIQUE, outcome BLOB NOT NULL);
CREATE TABLE card_events (
    number BIGINT PRIMARY KEY, uuid TEXT NOT NULL, kind BIGINT NOT NULL, device TEXT NOT NULL,
    at_ms BIGINT NOT NULL, run_id BIGINT NOT NULL, said TEXT NOT NULL, event BLOB NOT NULL);
CREATE INDEX card_events_of_card ON card_events (uuid, kind, number);
CREATE INDEX card_events_of_slot ON card_events (device, kind, number);

CREATE TABLE standings (subject_sha256 TEXT PRIMARY KEY, standing BLOB NOT NULL);
CREATE TABLE webhooks (number BIGINT PRIMARY KEY, queued_ms BIGINT NOT NULL, message BLOB NOT NULL);

CREATE TABLE authority (pem TEXT NOT NULL);
CREATE TABLE tokens (id TEXT PRIMARY KEY, token BLOB NOT NULL);
CREATE TABLE credentials (key_id TEXT PRIMARY KEY, credential BLOB NOT NULL);
CREATE TABLE audit (number BIGINT PRIMARY KEY, entry BLOB NOT NULL);
