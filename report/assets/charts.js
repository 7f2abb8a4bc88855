// One card's charts. Text goes in as text nodes, and never as markup.

const SVG_TAGS = ["svg", "path", "rect", "text"];

/** @type {(tag: string, attributes?: Attributes, ...children: Child[]) => Element} */
const element = (tag, attributes = {}, ...children) => {
  const made = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, String(value));
  made.append(...children.filter((child) => child !== null));
  return made;
};

/** @type {(caption: string, width: number, height: number, parts: Element[]) => Element} */
const figure = (caption, width, height, parts) => {
  const picture = element("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": caption }, ...parts);
  return element("figure", {}, element("figcaption", {}, caption), picture);
};

/** @type {(x: number, y: number, anchor: string, text: string) => Element} */
const label = (x, y, anchor, text) => element("text", { x, y, "text-anchor": anchor }, text);

/** @type {(x: number, top: number, bottom: number) => Element} */
const errorMark = (x, top, bottom) =>
  element("path", { class: "error", d: `M${x - 4} ${top - 9}l8 8m0 -8l-8 8M${x} ${top}V${bottom}` });

/** @type {(seconds: number) => string} */
const timeText = (seconds) => {
  if (seconds < 120) return `${Number(seconds.toFixed(1))} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
};

/** @type {(bytes: number) => string} */
const bytesText = (bytes) =>
  bytes < 2 ** 30 ? `${(bytes / 2 ** 20).toFixed(1)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`;

/**
 * At each of the card's own times: the 5th, 50th and 95th percentile of the peers that were still running.
 * @type {(times: number[], peers: Series[], measure: Measure) => { time: number, range: number[] }[]}
 */
const band = (times, peers, measure) =>
  times.flatMap((time) => {
    const values = peers.flatMap((peer) => {
      const step = peer.seconds.findIndex((end) => end >= time * 0.98);
      return peer[measure][step] ?? [];
    });
    values.sort((left, right) => left - right);
    const range = [0.05, 0.5, 0.95].map((share) => values[Math.round(share * (values.length - 1))]);
    return values.length > 0 ? [{ time, range }] : [];
  });

/** @type {(caption: string, measure: Measure, series: Series, peers: Series[]) => Element | null} */
const timeChart = (caption, measure, series, peers) => {
  const [left, right, top, bottom] = [38, 350, 14, 130];
  const own = series.seconds.flatMap((time, step) => {
    const value = series[measure][step];
    return value === null ? [] : [[time, value]];
  });
  if (own.length === 0) return null;
  const others = band(series.seconds, peers, measure);
  const values = [...own.map((point) => point[1]), ...others.flatMap((it) => it.range)];
  const [least, most] = [Math.min(...values), Math.max(...values)];
  // A scale of at least a fifth of the figure keeps noise from looking like a swing.
  const step = most > 400 ? 100 : 10;
  const [low, high] = [Math.floor(Math.min(least, 0.8 * most) / step) * step, Math.ceil((most + 1) / step) * step];
  const end = Math.max(...series.seconds, ...series.errors_at, 1);
  /** @type {(time: number) => number} */
  const x = (time) => left + ((right - left) * time) / end;
  /** @type {(value: number) => number} */
  const y = (value) => bottom - ((bottom - top) * (value - low)) / (high - low);
  /** @type {(kind: string, points: number[][]) => Element[]} */
  const line = (kind, points) => {
    const d = `M${points.map(([time, value]) => `${x(time)} ${y(value)}`).join("L")}h0`;
    return points.length > 0 ? [element("path", { class: kind, d })] : [];
  };
  const [lower, middle, upper] = [0, 1, 2].map((which) => others.map((it) => [it.time, it.range[which]]));
  const grid = [low, (low + high) / 2, high].flatMap((value) => [
    element("path", { class: "grid", d: `M${left} ${y(value)}H${right}` }),
    label(left - 5, y(value) + 4, "end", String(value)),
  ]);
  return figure(caption, 360, 150, [
    ...line("band", [...lower, ...upper.reverse()]),
    ...grid,
    ...line("median", middle),
    ...series.errors_at.map((time) => errorMark(x(time), top, bottom)),
    ...line("own", own),
    label(left, 146, "start", "0"),
    label(right, 146, "end", timeText(end)),
  ]);
};

/** @type {(card: Card) => Element | null} */
const memoryChart = (card) => {
  const offsets = [...new Set(card.errors.flatMap((error) => error.offset ?? []))];
  if (offsets.length === 0) return null;
  const size = Math.max(card.coverage?.tested_bytes ?? 1, ...offsets);
  const caption = `Where in the tested memory: ${offsets.length} ${offsets.length === 1 ? "address" : "addresses"}`;
  return figure(caption, 540, 56, [
    element("rect", { class: "unit", x: 6, y: 14, width: 528, height: 24 }),
    ...offsets.map((offset) => errorMark(6 + (528 * offset) / size, 14, 38)),
    label(6, 52, "start", "0"),
    label(534, 52, "end", bytesText(size)),
  ]);
};

/** @type {(card: Card) => Element | null} */
const unitChart = (card) => {
  // An SM that only read a bad cell is not at fault.
  const bad = new Set(card.errors.filter((error) => error.offset === null).flatMap((error) => error.unit ?? []));
  if (bad.size === 0) return null;
  const count = Math.min(Math.max(card.coverage?.units ?? 0, Math.max(...bad) + 1), 1024);
  const cells = Array.from({ length: count }, (_, unit) => {
    const [x, y, kind] = [6 + 24 * (unit % 22), 4 + 18 * Math.floor(unit / 22), bad.has(unit) ? "bad" : "good"];
    const text = element("text", { class: kind, x: x + 11, y: y + 12, "text-anchor": "middle" }, String(unit));
    return [element("rect", { class: `unit ${kind}`, x, y, width: 22, height: 16 }), text];
  });
  const units = card.kind === "gpu" ? "SMs" : "Cores";
  const caption = `${units} that computed a wrong value: ${[...bad].sort((left, right) => left - right).join(", ")}`;
  return figure(caption, 540, 8 + 18 * Math.ceil(count / 22), cells.flat());
};

/** @type {(card: Card, peers: Series[]) => Child[]} */
const charts = (card, peers) => {
  const series = card.telemetry?.series;
  /** @type {[string, Measure][]} */
  const measures = [
    ["Temperature, C", "temperature_c"],
    ["Power, W", "power_w"],
    ["SM clock, MHz", "sm_clock_mhz"],
  ];
  const overTime = measures.flatMap(
    ([caption, measure]) => (series && timeChart(caption, measure, series, peers)) ?? [],
  );
  const others =
    peers.length > 0
      ? `Dashed line and grey band: the median and middle 90% of its model's other cards (${peers.length}).`
      : "It has no peer.";
  const key = `Solid line: this card, in its first test. ${others} A cross marks an error.`;
  return [
    element("div", { class: "charts" }, ...overTime),
    overTime.length > 0 ? element("small", {}, key) : null,
    element("div", { class: "charts" }, memoryChart(card), unitChart(card)),
  ];
};
