// Brings the page to life: search, filters, and the dialog of a device's details. It uses details.js.

const MOST_DEVICES_LISTED = 24;
const DEVICE_FRAGMENT = "#device=";

/**
 * Reads the data that html/cards.rs has packed into the page.
 * @type {() => Promise<Data>}
 */
const unpackData = () => {
  const base64 = document.getElementById("data")?.textContent ?? "";
  const gzipped = Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0));
  const json = new Blob([gzipped]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(json).json();
};

/**
 * Opens the dialog for the device that the URL names, or closes it if the URL names none.
 * @type {(dialog: HTMLDialogElement, data: Data) => void}
 */
const updateDialog = (dialog, data) => {
  const id = new URLSearchParams(location.hash.slice(1)).get("device");
  const card = data.devices.find((device) => device.id === id);
  if (!card) {
    dialog.close();
    return;
  }
  const closeButton = element("button", {}, "Close");
  closeButton.addEventListener("click", () => dialog.close());
  // The dialog covers the page's own warning about simulated GPUs, so it repeats it.
  const warning = document.getElementById("simulated")?.textContent;
  const banner = warning ? element("p", { class: "mark" }, warning) : null;
  dialog.replaceChildren(element("div", {}, banner, closeButton, ...deviceDetails(card, data)));
  if (!dialog.open) dialog.showModal();
};

/** @type {(data: Data) => void} */
const setUpDialog = (data) => {
  const dialog = /** @type {HTMLDialogElement} */ (document.getElementById("card"));
  dialog.addEventListener("close", () => {
    // Otherwise a second click on the same device would not change the URL, and so would open nothing.
    if (!dialog.open && location.hash.startsWith(DEVICE_FRAGMENT)) history.replaceState(null, "", "#closed");
  });
  addEventListener("hashchange", () => updateDialog(dialog, data));
  updateDialog(dialog, data);
};

/**
 * Shows the charts of these devices under a title, the worst verdict first.
 * @type {(title: string, cards: Card[], data: Data) => void}
 */
const listDevices = (title, cards, data) => {
  const section = document.getElementById("cards");
  if (!section) return;
  section.replaceChildren();
  if (cards.length === 0) return;

  const verdicts = Object.keys(SIGNS);
  const sorted = [...cards].sort((left, right) => verdicts.indexOf(left.verdict) - verdicts.indexOf(right.verdict));
  const articles = sorted.slice(0, MOST_DEVICES_LISTED).map((card) => deviceArticle(card, data));
  section.append(element("h2", {}, title), ...articles);
  const leftOut = cards.length - articles.length;
  if (leftOut > 0) section.append(element("p", {}, `And ${leftOut} more. Search for one, or click it on the map.`));
};

/**
 * Lists the devices that a search found. With no search it lists the faulty ones, or all of a small healthy fleet.
 * @type {(found: Card[], isSearch: boolean, data: Data) => void}
 */
const listFoundDevices = (found, isSearch, data) => {
  const faulty = found.filter((card) => card.verdict === "fail" || card.verdict === "suspect");
  // A port that passed has no chart, and the network's map has its speed.
  const notPorts = found.filter((card) => card.kind !== "port");
  if (isSearch) listDevices("Devices that match", found, data);
  else if (faulty.length > 0) listDevices("Failed and suspect devices", faulty, data);
  else listDevices("Devices", notPorts.length > MOST_DEVICES_LISTED ? [] : notPorts, data);
};

/**
 * The text that a search looks through for a node: its name and its labels.
 * @type {(node: string, data: Data) => string}
 */
const nodeSearchText = (node, data) => {
  const labels = Object.entries(data.labels[node] ?? {}).map(([key, value]) => `${key}=${value}`);
  return [node, ...labels].join(" ").toLowerCase();
};

/** @type {(card: Card, data: Data) => string} */
const deviceSearchText = (card, data) => {
  const own = [card.id, card.model, card.serial, card.uuid, card.pci_address, card.reason];
  if (card.port) own.push(card.port.rail, card.port.leaf, card.port.address, card.port.hardware_address);
  return `${nodeSearchText(card.node, data)} ${own.join(" ").toLowerCase()}`;
};

/** @type {(filter: Filter, text: string, verdict: string) => boolean} */
const passesFilter = (filter, text, verdict) =>
  filter.verdicts.includes(verdict) && filter.words.every((word) => text.includes(word));

/**
 * Dims the devices that were not found, and hides the nodes and racks in which nothing was.
 * @type {(filter: Filter, found: Card[], data: Data) => void}
 */
const filterMap = (filter, found, data) => {
  const foundIds = new Set(found.map((card) => card.id));
  const foundNodes = new Set(found.map((card) => card.node));
  for (const node of document.querySelectorAll(".node")) {
    const name = node.getAttribute("data-name") ?? "";
    const verdict = node.getAttribute("data-verdict") ?? "";
    const isShown = foundNodes.has(name) || passesFilter(filter, nodeSearchText(name, data), verdict);
    node.toggleAttribute("hidden", !isShown);
    for (const cell of node.querySelectorAll("a")) {
      const id = decodeURIComponent(cell.hash.slice(DEVICE_FRAGMENT.length));
      cell.classList.toggle("dim", !foundIds.has(id));
    }
  }
  for (const cell of document.querySelectorAll("#ports a")) {
    const fragment = cell.getAttribute("href") ?? "";
    cell.classList.toggle("dim", !foundIds.has(decodeURIComponent(fragment.slice(DEVICE_FRAGMENT.length))));
  }
  for (const rack of document.querySelectorAll(".rack")) {
    rack.toggleAttribute("hidden", !rack.querySelector(".node:not([hidden])"));
  }
};

/** @type {(controls: HTMLElement, data: Data) => void} */
const setUpFilters = (controls, data) => {
  const [search, ...checkboxes] = controls.querySelectorAll("input");
  const searchTexts = data.devices.map((card) => deviceSearchText(card, data));
  const apply = () => {
    const filter = {
      words: search.value.toLowerCase().split(/\s+/).filter(Boolean),
      verdicts: checkboxes.filter((checkbox) => checkbox.checked).map((checkbox) => checkbox.value),
    };
    const found = data.devices.filter((card, index) => passesFilter(filter, searchTexts[index], card.verdict));
    filterMap(filter, found, data);
    controls.querySelector("output")?.replaceChildren(`${found.length} of ${data.devices.length} devices`);
    listFoundDevices(found, filter.words.length > 0, data);
  };
  controls.hidden = false;
  controls.addEventListener("input", apply);
  apply();
};

// Paper cannot be clicked, so every finding and all its evidence is unfolded for printing.
addEventListener("beforeprint", () => {
  const allFolded = document.querySelectorAll("#actions details:not(.jobs), .stacks > details");
  for (const folded of allFolded) folded.setAttribute("open", "");
});

unpackData().then((data) => {
  // A report with no verdicts has no map, and so nothing to filter.
  const controls = document.getElementById("filters");
  if (controls) setUpFilters(controls, data);
  else listDevices("Cards", data.devices, data);
  setUpDialog(data);
  // The checks in a browser wait for this.
  document.body.dataset.ready = "true";
});
