// What the page shows of one device: its facts, its charts and its tables. It uses charts.js and ports.js.

/** No more peers than this are drawn, chosen evenly, so that a chart is quick in any fleet. */
const MOST_PEERS = 2000;

/**
 * Each verdict's sign, the worst first.
 * @type {Record<string, string>}
 */
const SIGNS = { fail: "X", suspect: "!", untested: "?", pass: "" };

/**
 * Names for the fields of a device's `health` and `measured`. Any other field is shown under its own name.
 * @type {Record<string, string>}
 */
const HEALTH_NAMES = {
  peak_temperature_c: "Highest temperature, C",
  heating_power_w: "Power while heated, W",
  heating_power_percent: "Power while heated, % of its limit",
  wrong_values: "Wrong values",
  ecc_corrected: "New corrected ECC errors",
  ecc_uncorrected: "New uncorrected ECC errors",
  pcie_replays: "New PCIe replays",
  nvlink_errors: "New NVLink errors",
  retired_pages: "Retired pages",
  remapped_rows: "Remapped rows",
  remap_failed: "A remap failed",
  sram_threshold_exceeded: "SRAM errors past the threshold",
  pcie_width: "PCIe lanes",
  pcie_generation: "PCIe generation",
  nvlinks_active: "Active NVLinks",
  part_repair_pending: "A repair waits for a reset",
  unrepairable_memory: "Unrepairable memory",
  recovery_action: "NVML recovery action",
  fabric: "NVLink fabric",
};

/**
 * A table, or nothing if it has no rows.
 * @type {(header: string[], rows: Cell[][]) => Element | null}
 */
const table = (header, rows) => {
  if (rows.length === 0) return null;
  /** @type {(tag: string, cells: Cell[]) => Element} */
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, String(cell ?? ""))));
  const whole = element("table", {}, row("th", header), ...rows.map((cells) => row("td", cells)));
  return element("div", { class: "scroll" }, whole);
};

/**
 * Names with their values. Those whose value is not known are left out.
 * @type {(facts: [name: string, value: unknown][]) => Element}
 */
const factList = (facts) => {
  const list = element("dl");
  for (const [name, value] of facts) {
    if (value === null || value === undefined) continue;
    list.append(element("div", {}, element("dt", {}, name), element("dd", {}, String(value))));
  }
  return list;
};

/**
 * Text in which a command between backticks is shown as code. Unless the backticks pair up, it is left as it is.
 * @type {(text: string) => Child[]}
 */
const sentence = (text) => {
  const parts = text.split("`");
  const isPaired = parts.length % 2 === 1;
  if (!isPaired) return [text];
  return parts.map((part, index) => (index % 2 === 1 ? element("code", {}, part) : part));
};

/**
 * The fragment of a URL that opens a device's details.
 * @type {(card: Card) => string}
 */
const deviceFragment = (card) => `#device=${encodeURIComponent(card.id)}`;

/** @type {(card: Card, data: Data, name: Child) => Element} */
const heading = (card, data, name) => {
  if (!data.has_verdicts) return element("h3", {}, name);
  const sign = element("i", { class: `cell ${card.verdict}` }, SIGNS[card.verdict]);
  const reason = card.reason ? ` (${card.reason})` : "";
  return element("h3", {}, sign, " ", name, `: ${card.verdict}${reason}`);
};

/**
 * The readings of the other cards of this card's model.
 * @type {(card: Card, data: Data) => Series[]}
 */
const peerSeries = (card, data) => {
  if (!card.telemetry) return [];
  const peers = data.devices.filter((other) => other !== card && other.model === card.model);
  const stride = Math.ceil(peers.length / MOST_PEERS);
  const chosen = peers.filter((_, index) => index % stride === 0);
  return chosen.flatMap((peer) => peer.telemetry?.series ?? []);
};

/** @type {(card: Card, data: Data) => Element} */
const identity = (card, data) =>
  factList([
    ...Object.entries(data.labels[card.node] ?? {}),
    ["Slot", card.slot],
    ["PCI address", card.pci_address],
    ["Serial", card.serial],
    ["Model", card.model],
    ["UUID", card.uuid],
    ["VBIOS", card.vbios],
    ...portFacts(card),
    ["Last tested", card.tested && `${card.tested.time}, run ${card.tested.run}`],
  ]);

/** @type {(card: Card) => Element | null} */
const findingText = (card) => {
  if (!card.summary) return null;
  const nextStep = sentence(card.next_step ?? "");
  return element("p", {}, ...sentence(card.summary), " ", element("b", {}, "Next: "), ...nextStep);
};

/** @type {(card: Card) => Element | null} */
const givenList = (card) =>
  card.given ? element("ul", {}, ...card.given.map((line) => element("li", {}, line))) : null;

/** @type {(card: Card) => Element | null} */
const speedTable = (card) => {
  const rows = SPEEDS.flatMap(({ field, name, unit }) => {
    const speed = card.speeds?.[field];
    return speed ? [[`${name}, ${unit}`, speed.measured, speed.rated, speed.peers]] : [];
  });
  return table(["Speed", "Measured", "Rated", "Median of its model"], rows);
};

/** @type {(card: Card) => Element} */
const counters = (card) => {
  const figures = card.health ?? card.measured ?? {};
  /** @type {[name: string, value: unknown][]} */
  const health = Object.entries(figures).map(([field, value]) => [HEALTH_NAMES[field] ?? field, value]);
  return factList([
    ["Load that heated it", card.telemetry?.heater],
    ["Power while heated, % of its limit", card.telemetry?.heating_power_percent],
    ...health,
    ...portFigures(card),
  ]);
};

/** @type {(test: TestResult) => string} */
const testSpeed = (test) => {
  if (test.gflop_per_s !== null) return `${test.gflop_per_s} GFLOP/s`;
  if (test.gb_per_s !== null) return `${test.gb_per_s} GB/s`;
  return "";
};

/** @type {(card: Card) => Element | null} */
const testTable = (card) =>
  table(
    ["Test", "Role", "Rounds", "Failed rounds", "Wrong values", "Speed"],
    card.tests.map((test) => [test.name, test.role, test.rounds, test.failed_rounds, test.wrong, testSpeed(test)]),
  );

/** @type {(card: Card) => Element | null} */
const errorTable = (card) => {
  const rows = card.errors.map((error) => {
    const offset = error.offset === null ? null : `0x${error.offset.toString(16)}`;
    return [error.test, error.role, offset, error.unit, error.part, error.expected, error.got, error.temperature_c];
  });
  return table(["Wrong value in", "Role", "Offset", "SM or core", "Part", "Expected", "Got", "Temperature, C"], rows);
};

/**
 * Links to the coordinator's other pages about the card. A saved report has none.
 * @type {(card: Card) => Element | null}
 */
const servedLinks = (card) => {
  if (!document.body.classList.contains("served")) return null;
  const links = element("p");
  const name = card.kind === "port" ? card.id : card.uuid;
  if (name) {
    links.append(element("a", { href: `/cards/${encodeURIComponent(name)}` }, "History"), " ");
  }
  if (card.tested) {
    links.append(element("a", { href: `/runs/${card.tested.run}${deviceFragment(card)}` }, "Last burn-in"));
  }
  return links;
};

/**
 * A device's charts, for the list on the page. Its finding is already in the table above that.
 * @type {(card: Card, data: Data) => Element}
 */
const deviceArticle = (card, data) => {
  const link = element("a", { href: deviceFragment(card) }, card.id);
  return element(
    "article",
    {},
    heading(card, data, link),
    identity(card, data),
    ...charts(card, peerSeries(card, data)),
    flowTable(card, data),
  );
};

/**
 * Everything about a device, for the dialog.
 * @type {(card: Card, data: Data) => Child[]}
 */
const deviceDetails = (card, data) => [
  heading(card, data, card.id),
  findingText(card),
  identity(card, data),
  givenList(card),
  ...charts(card, peerSeries(card, data)),
  servedLinks(card),
  speedTable(card),
  counters(card),
  ...(card.kind === "port" ? portTables(card, data) : [testTable(card), errorTable(card)]),
];
