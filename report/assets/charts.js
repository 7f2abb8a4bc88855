// The charts of one device, as SVG. Text goes in as text nodes, and never as markup.
// The page joins this file, details.js, ports.js and report.js into one script, in that order.

const SVG_TAGS = ["svg", "path", "rect", "text"];
/** How far a label stands from the edge of what it labels, in SVG units. */
const LABEL_GAP = 5;
/** Moves a label down so that its middle, and not its baseline, is at a given height. */
const LABEL_DROP = 4;

/** The size of a chart over time, and the edges of the plot inside it. */
const TIME_CHART = { width: 360, height: 150, left: 38, right: 350, top: 14, bottom: 130, labelsAt: 146 };
/** The size of the chart of memory, and the edges of its bar. */
const MEMORY_CHART = { width: 540, height: 56, left: 6, right: 534, top: 14, bottom: 38, labelsAt: 52 };
/** The width of the chart of speeds, the edges of its bars, and the height of a row and of its bar. */
const SPEED_CHART = { width: 540, left: 105, right: 320, row: 22, bar: 12 };
/** The width of the grid of SMs or cores, and the measures of its cells. */
const UNIT_CHART = { width: 540, margin: 6, digitWidth: 8, padding: 8, cellHeight: 16, gap: 2 };
const MOST_UNITS_DRAWN = 1024;

/** @type {{ measure: Measure, caption: string }[]} */
const MEASURES = [
  { measure: "temperature_c", caption: "Temperature, C" },
  { measure: "power_w", caption: "Power, W" },
  { measure: "sm_clock_mhz", caption: "SM clock, MHz" },
];

/** The fields of a card's `speeds`. */
const SPEEDS = [
  { field: "memory_gb_per_s", name: "Memory", unit: "GB/s" },
  { field: "fp32_gflop_per_s", name: "FP32", unit: "GFLOP/s" },
  { field: "tensor_gflop_per_s", name: "Tensor", unit: "GFLOP/s" },
  { field: "pcie_gb_per_s", name: "PCIe", unit: "GB/s" },
  { field: "peer_gb_per_s", name: "Card to card", unit: "GB/s" },
];

/**
 * Makes an HTML or SVG element. Children that are null are left out.
 * @type {(tag: string, attributes?: Attributes, ...children: Child[]) => Element}
 */
const element = (tag, attributes = {}, ...children) => {
  const made = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, String(value));
  made.append(...children.filter((child) => child !== null));
  return made;
};

/** @type {(caption: string, size: { width: number, height: number }, parts: Element[]) => Element} */
const figure = (caption, { width, height }, parts) => {
  const picture = element("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": caption }, ...parts);
  return element("figure", {}, element("figcaption", {}, caption), picture);
};

/** @type {(x: number, y: number, anchor: "start" | "middle" | "end", text: string) => Element} */
const label = (x, y, anchor, text) => element("text", { x, y, "text-anchor": anchor }, text);

/**
 * A vertical line with a cross on top.
 * @type {(x: number, plot: { top: number, bottom: number }) => Element}
 */
const errorMark = (x, { top, bottom }) =>
  element("path", { class: "error", d: `M${x - 4} ${top - 9}l8 8m0 -8l-8 8M${x} ${top}V${bottom}` });

/** @type {(seconds: number) => string} */
const timeText = (seconds) => {
  const minutes = seconds / 60;
  const hours = minutes / 60;
  if (minutes < 2) return `${Number(seconds.toFixed(1))} s`;
  if (hours < 2) return `${Math.round(minutes)} min`;
  return `${hours.toFixed(1)} h`;
};

/** @type {(bytes: number) => string} */
const bytesText = (bytes) =>
  bytes < 2 ** 30 ? `${(bytes / 2 ** 20).toFixed(1)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`;

/** @type {(sorted: number[], share: number) => number} */
const percentile = (sorted, share) => sorted[Math.round(share * (sorted.length - 1))];

/** Peers' steps end at slightly different times, so one that ends this much earlier counts as the same step. */
const SAME_STEP_SHARE = 0.98;

/**
 * At each of these times, the median and the middle 90% of the peers that were still running.
 * @type {(times: number[], peers: Series[], measure: Measure) => { low: Point[], median: Point[], high: Point[] }}
 */
const peerBand = (times, peers, measure) => {
  /** @type {{ low: Point[], median: Point[], high: Point[] }} */
  const band = { low: [], median: [], high: [] };
  for (const time of times) {
    const values = peers.flatMap((peer) => {
      const step = peer.seconds.findIndex((end) => end >= time * SAME_STEP_SHARE);
      return peer[measure][step] ?? [];
    });
    if (values.length === 0) continue;
    values.sort((left, right) => left - right);
    band.low.push({ time, value: percentile(values, 0.05) });
    band.median.push({ time, value: percentile(values, 0.5) });
    band.high.push({ time, value: percentile(values, 0.95) });
  }
  return band;
};

/**
 * Round limits for an axis. It spans at least a fifth of the highest value, so that noise does not look like a swing.
 * @type {(points: Point[]) => { low: number, high: number }}
 */
const axisLimits = (points) => {
  const values = points.map((point) => point.value);
  const most = Math.max(...values);
  const least = Math.min(...values, 0.8 * most);
  const step = most > 400 ? 100 : 10;
  return { low: Math.floor(least / step) * step, high: Math.ceil((most + 1) / step) * step };
};

/**
 * One measure over the time of the test, in front of the peers' band, with the errors marked.
 * @type {(caption: string, measure: Measure, series: Series, peers: Series[]) => Element | null}
 */
const timeChart = (caption, measure, series, peers) => {
  const own = series.seconds.flatMap((time, step) => {
    const value = series[measure][step];
    return value === null ? [] : [{ time, value }];
  });
  if (own.length === 0) return null;
  const band = peerBand(series.seconds, peers, measure);
  const { low, high } = axisLimits([...own, ...band.low, ...band.high]);
  const end = Math.max(...series.seconds, ...series.errors_at, 1);

  const { left, right, top, bottom, labelsAt } = TIME_CHART;
  /** @type {(time: number) => number} */
  const x = (time) => left + ((right - left) * time) / end;
  /** @type {(value: number) => number} */
  const y = (value) => bottom - ((bottom - top) * (value - low)) / (high - low);
  /** @type {(kind: string, points: Point[]) => Element[]} */
  const line = (kind, points) => {
    if (points.length === 0) return [];
    const corners = points.map((point) => `${x(point.time)} ${y(point.value)}`);
    // The final h0 makes a line of a single point show as a dot.
    return [element("path", { class: kind, d: `M${corners.join("L")}h0` })];
  };
  const grid = [low, (low + high) / 2, high].flatMap((value) => [
    element("path", { class: "grid", d: `M${left} ${y(value)}H${right}` }),
    label(left - LABEL_GAP, y(value) + LABEL_DROP, "end", String(value)),
  ]);
  return figure(caption, TIME_CHART, [
    ...line("band", [...band.low, ...band.high.reverse()]),
    ...grid,
    ...line("median", band.median),
    ...series.errors_at.map((time) => errorMark(x(time), TIME_CHART)),
    ...line("own", own),
    label(left, labelsAt, "start", "0"),
    label(right, labelsAt, "end", timeText(end)),
  ]);
};

/**
 * A bar for each of the card's speeds, as a share of the median of its model. This is what shows a straggler.
 * @type {(card: Card) => Element | null}
 */
const speedChart = (card) => {
  const rows = SPEEDS.flatMap(({ field, name, unit }) => {
    const speed = card.speeds?.[field];
    if (!speed?.peers) return [];
    const share = speed.measured / speed.peers;
    return [{ name, share, text: `${Math.round(100 * share)}% (${speed.measured} ${unit})` }];
  });
  if (rows.length === 0) return null;

  const { width, left, right, row, bar } = SPEED_CHART;
  const height = row * rows.length;
  const widthOfMedian = (right - left) / Math.max(1, ...rows.map(({ share }) => share));
  const bars = rows.flatMap(({ name, share, text }, index) => {
    const middle = row * (index + 0.5);
    return [
      label(left - LABEL_GAP, middle + LABEL_DROP, "end", name),
      element("rect", { class: "speed", x: left, y: middle - bar / 2, width: share * widthOfMedian, height: bar }),
      label(right + LABEL_GAP, middle + LABEL_DROP, "start", text),
    ];
  });
  const median = element("path", { class: "median", d: `M${left + widthOfMedian} 0V${height}` });
  return figure("Speed, against the median of its model (dashed line)", { width, height }, [...bars, median]);
};

/**
 * Where in the tested memory the wrong values were.
 * @type {(card: Card) => Element | null}
 */
const memoryChart = (card) => {
  const offsets = [...new Set(card.errors.flatMap((error) => error.offset ?? []))];
  // A port's offsets are in a stream of data, and not in memory.
  if (offsets.length === 0 || card.kind === "port") return null;
  const size = Math.max(card.coverage?.tested_bytes ?? 1, ...offsets);
  const addresses = offsets.length === 1 ? "1 address" : `${offsets.length} addresses`;
  const { left, right, top, bottom, labelsAt } = MEMORY_CHART;
  return figure(`Wrong values at ${addresses} in the tested memory`, MEMORY_CHART, [
    element("rect", { class: "unit", x: left, y: top, width: right - left, height: bottom - top }),
    ...offsets.map((offset) => errorMark(left + ((right - left) * offset) / size, MEMORY_CHART)),
    label(left, labelsAt, "start", "0"),
    label(right, labelsAt, "end", bytesText(size)),
  ]);
};

/**
 * A grid of a card's SMs or a host's cores, in which those that computed wrong values stand out.
 * @type {(card: Card) => Element | null}
 */
const unitChart = (card) => {
  // An error with an offset is in memory, and the SM that read it is not at fault.
  const computeErrors = card.errors.filter((error) => error.offset === null);
  const bad = new Set(computeErrors.flatMap((error) => error.unit ?? []));
  if (bad.size === 0) return null;
  const units = Math.min(Math.max(card.coverage?.units ?? 0, Math.max(...bad) + 1), MOST_UNITS_DRAWN);

  const { width, margin, digitWidth, padding, cellHeight, gap } = UNIT_CHART;
  const cellWidth = digitWidth * String(units - 1).length + padding;
  const cellsInARow = Math.floor((width - 2 * margin) / (cellWidth + gap));
  const parts = [];
  for (let unit = 0; unit < units; unit++) {
    const x = margin + (cellWidth + gap) * (unit % cellsInARow);
    const y = margin + (cellHeight + gap) * Math.floor(unit / cellsInARow);
    const kind = bad.has(unit) ? "bad" : "good";
    const number = label(x + cellWidth / 2, y + cellHeight / 2 + LABEL_DROP, "middle", String(unit));
    number.classList.add(kind);
    parts.push(element("rect", { class: `unit ${kind}`, x, y, width: cellWidth, height: cellHeight }), number);
  }
  const height = 2 * margin + (cellHeight + gap) * Math.ceil(units / cellsInARow);

  const noun = card.kind === "gpu" ? "SM" : "core";
  const names = [...bad].sort((left, right) => left - right).map((unit) => `${noun} ${unit}`);
  return figure(`Wrong values came from ${names.join(", ")}`, { width, height }, parts);
};

/** @type {(peers: number) => string} */
const legend = (peers) => {
  const others =
    peers > 0
      ? `Dashed line and grey band: the median and middle 90% of the other cards of its model (${peers} in all).`
      : "There is no other card of its model to compare it with.";
  return `Solid line: this card during its first test. ${others} A cross marks an error.`;
};

/**
 * Every chart that there is data for. `peers` are the readings of the other cards of its model.
 * @type {(card: Card, peers: Series[]) => Child[]}
 */
const charts = (card, peers) => {
  const series = card.telemetry?.series;
  const overTime = series
    ? MEASURES.flatMap(({ measure, caption }) => timeChart(caption, measure, series, peers) ?? [])
    : [];
  return [
    element("div", { class: "charts" }, ...overTime),
    overTime.length > 0 ? element("small", {}, legend(peers.length)) : null,
    element("div", { class: "charts wide" }, memoryChart(card), unitChart(card), speedChart(card)),
  ];
};
