// The types of the page's script. Most are parts of the report, which docs/report.md describes.

/** A reading that is charted over time. */
type Measure = "temperature_c" | "power_w" | "sm_clock_mhz";
/** The readings over a test: one value of each measure for each step. */
type Series = Record<Measure, (number | null)[]> & { seconds: number[]; errors_at: number[] };
type Point = { time: number; value: number };

type Attributes = Record<string, string | number>;
/** What an element can hold. Null stands for nothing. */
type Child = Node | string | null;
/** The content of a table's cell. Null leaves it empty. */
type Cell = string | number | null;
/** What the user has typed in the search box, and the verdicts that are ticked. */
type Filter = { words: string[]; verdicts: string[] };

interface WrongValue {
  test: string;
  role: string;
  offset: number | null;
  expected: string;
  got: string;
  unit: number | null;
  part: string | null;
  temperature_c: number | null;
}

interface TestResult {
  name: string;
  role: string;
  rounds: number;
  failed_rounds: number;
  wrong: number;
  gb_per_s: number | null;
  gflop_per_s: number | null;
}

interface Speed {
  measured: number;
  rated: number | null;
  peers: number | null;
}

interface PortDetails {
  link: string;
  rail: string | null;
  leaf: string | null;
  address: string | null;
  hardware_address: string | null;
  rate_gbit_per_s: number | null;
  mtu: number | null;
  gbit_per_s: number | null;
  gpu_gbit_per_s: number | null;
  latency_us: number | null;
  retransmitted_percent: number | null;
  errors: number | null;
  link_downs: number | null;
}

interface Flow {
  round: number;
  stage: string;
  ports: [string, string];
  outcome: string;
  gbit_per_s: [number | null, number | null];
  latency_us: number | null;
  retransmitted_percent: number | null;
  wrong: number;
}

type TextField = "reason" | "model" | "uuid" | "pci_address" | "serial" | "slot" | "vbios" | "summary" | "next_step";
/** A card, a host or a port, with the `summary` and `next_step` of the finding behind its verdict. */
type Card = Record<TextField, string | null> & {
  id: string;
  node: string;
  kind: string;
  verdict: string;
  coverage: { tested_bytes: number; units: number } | null;
  telemetry: { series: Series; heater: string | null; heating_power_percent: number | null } | null;
  speeds: Record<string, Speed | null> | null;
  health: Record<string, number | string | boolean | null> | null;
  tested: { run: number; time: string } | null;
  given?: string[];
  measured?: Record<string, number>;
  tests: TestResult[];
  errors: WrongValue[];
  port?: PortDetails;
};

/** What html/cards.rs packs into the page. */
interface Data {
  has_verdicts: boolean;
  labels: Record<string, Record<string, string>>;
  devices: Card[];
  flows?: Flow[];
}
