// What the page shows of one network port, among a device's details. It uses details.js.

/**
 * What a port is and where. Other devices have none of this.
 * @type {(card: Card) => [name: string, value: unknown][]}
 */
const portFacts = ({ port }) => [
  ["Link", port?.link],
  ["Rail", port?.rail],
  ["Leaf", port?.leaf],
  ["Address", port?.address],
  ["Hardware address", port?.hardware_address],
  ["Link rate, Gbit/s", port?.rate_gbit_per_s],
  ["MTU", port?.mtu],
];

/**
 * What was measured on a port.
 * @type {(card: Card) => [name: string, value: unknown][]}
 */
const portFigures = ({ port }) => [
  ["Best flow, Gbit/s", port?.gbit_per_s],
  ["From GPU memory, Gbit/s", port?.gpu_gbit_per_s],
  ["Lowest latency, µs", port?.latency_us],
  ["Least retransmitted, %", port?.retransmitted_percent],
  ["New errors", port?.errors],
  ["Link drops", port?.link_downs],
];

/**
 * A port's flows. Each partner comes with its verdict, which shows whose fault a bad flow was.
 * @type {(card: Card, data: Data) => Element | null}
 */
const flowTable = (card, data) => {
  if (card.kind !== "port") return null;
  const flows = (data.flows ?? []).filter((flow) => flow.ports.includes(card.id));
  const rows = flows.map((flow) => {
    const own = flow.ports.indexOf(card.id);
    const partner = flow.ports[1 - own];
    const verdict = data.devices.find((device) => device.id === partner)?.verdict;
    return [
      `${flow.round}, ${flow.stage}`,
      verdict ? `${partner} (${verdict})` : partner,
      flow.outcome,
      flow.gbit_per_s[own],
      flow.gbit_per_s[1 - own],
      flow.latency_us,
      flow.retransmitted_percent,
      flow.wrong,
    ];
  });
  const figures = ["Sent, Gbit/s", "Received, Gbit/s", "Latency, µs", "Retransmitted, %", "Wrong words"];
  return table(["Round", "Partner", "Flow", ...figures], rows);
};

/**
 * A port's flows, its tests, and the wrong words that it received.
 * @type {(card: Card, data: Data) => Child[]}
 */
const portTables = (card, data) => [
  flowTable(card, data),
  table(
    ["Test", "Flows", "Flows with wrong words", "Wrong words"],
    card.tests.map((test) => [test.name, test.rounds, test.failed_rounds, test.wrong]),
  ),
  table(
    ["Wrong word in", "Bytes into the stream", "Expected", "Got"],
    card.errors.map((error) => [error.test, error.offset, error.expected, error.got]),
  ),
];
