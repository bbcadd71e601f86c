// What a person keeps, drops and relabels in an audit, and the manifest that follows. No image is touched.

// The browser keeps the choices by the set's location and each image's id, so they outlast the next audit.
const STORE = `sigmaview ${document.getElementById("location")?.textContent ?? location.pathname}`;
const choices = new Map(stored()); // from an id to { keep, label }

// A browser may deny a local file its storage. The choices then last as long as the page.
function stored(entries) {
  try {
    if (entries) localStorage.setItem(STORE, JSON.stringify(entries));
    return JSON.parse(localStorage.getItem(STORE));
  } catch {
    return null;
  }
}

const knownLabels = new Set(data.labels);
const isKept = (row) => !(row in data.causes) && (choices.get(data.ids[row])?.keep ?? verdicts[row] === "passed");
const labelOf = (row) => choices.get(data.ids[row])?.label ?? data.labels?.[row] ?? "";

function choose(rows, choice) {
  for (const row of rows) choices.set(data.ids[row], { ...choices.get(data.ids[row]), ...choice(row) });
  showChoices();
}

function showChoice(control) {
  const row = Number(control.dataset.row);
  const [keep, drop, label] = control.children;
  [keep.ariaPressed, drop.ariaPressed] = [isKept(row), !isKept(row)];
  if (label) label.value = labelOf(row);
  return control;
}

function showChoices() {
  stored([...choices]);
  document.querySelectorAll(".choices[data-row]").forEach(showChoice);
  const kept = everyRow.filter(isKept);
  const relabelled = kept.filter((row) => labelOf(row) !== (data.labels?.[row] ?? "")).length;
  const counts = [`${grouped(kept.length)} kept`, `${grouped(everyRow.length - kept.length)} dropped`, `${grouped(relabelled)} relabelled`];
  const unknown = new Set(kept.map(labelOf).filter((label) => label && !knownLabels.has(label)));
  if (unknown.size) counts.push(`new labels: ${[...unknown].join(", ")}`);
  document.querySelector("#saving [role=status]").textContent = counts.join(" · ");
}

function choiceControl(row) {
  if (!data.review || row in data.causes) return null;
  const button = (text, choice) => element("button", { type: "button", onclick: () => choose([row], () => choice) }, text);
  const [suggested] = data.review.doubts[row] ?? [];
  const label = element("input", { ariaLabel: `Label of ${data.ids[row]}`, placeholder: "Label", autocomplete: "off" });
  label.setAttribute("list", "labels");
  label.onchange = () => choose([row], () => label.value.trim() && { keep: true, label: label.value.trim() });
  const relabel = suggested && button(`Relabel as ${suggested}`, { keep: true, label: suggested });
  const control = element("div", { className: "choices" }, button("Keep", { keep: true }), button("Drop", { keep: false }), data.labels && label, relabel);
  control.dataset.row = row;
  return showChoice(control);
}

// As in clean.csv, an apostrophe keeps a spreadsheet from running a cell as a formula.
const csvCell = (text) => `"${text.replace(/^[=+\-@\t\r]/, "'$&").replaceAll('"', '""')}"`;

function saveManifest() {
  const names = Object.keys(data.review.manifest);
  const cell = (name, row) => (name === "label" ? labelOf(row) : data.review.manifest[name][row]);
  const lines = everyRow.filter(isKept).map((row) => names.map((name) => csvCell(cell(name, row))).join(","));
  const file = new Blob([[names.join(","), ...lines, ""].join("\r\n")], { type: "text/csv" });
  element("a", { href: URL.createObjectURL(file), download: "reviewed.csv" }).click();
}
