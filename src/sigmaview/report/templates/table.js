// Every row, sorted and filtered in arrays. Only one page of them is ever in the document.

const table = document.getElementById("table");
const search = table.querySelector("input");
const show = table.querySelector("select");
const headers = table.querySelectorAll("th");
const DESCENDING_FIRST = ["score", "uncertainty"];
let order, searchable, chosenSet;

// Case and accents are ignored; file systems also differ in how they encode an accent.
const folded = (text) => text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase();

function sorted(key, sign) {
  if (key === "id") {
    const { compare } = new Intl.Collator("en", { numeric: true });
    return everyRow.slice().sort((a, b) => sign * compare(data.ids[a], data.ids[b]));
  }
  const ranks = { flagged: 0, unreadable: 1, passed: 2 };
  const values = key === "row" ? everyRow : key === "verdict" ? verdicts.map((name) => ranks[name]) : columns[key];
  const missing = (row) => Number.isNaN(values[row]);
  const present = everyRow.filter((row) => !missing(row));
  return present.sort((a, b) => sign * (values[a] - values[b])).concat(everyRow.filter(missing));
}

const aside = (text) => text && element("small", {}, text);

function tableRow(row) {
  const name = element("span", {}, data.ids[row]);
  const cells = [
    [grouped(row + 1)],
    [row in data.pictureOf ? opener(row, picture(data.pictureOf[row]), name) : name, choiceControl(row)],
    [badge(row), aside(data.causes[row] ?? data.reasons[row])],
    [figure(columns.score[row])],
    [figure(columns.p_value[row]), aside(hasLowestPValue(row) && "the lowest")],
    [figure(columns.uncertainty[row])],
  ];
  return element("tr", {}, ...cells.map((content) => element("td", {}, ...content)));
}

const showRows = paged(table, table.querySelector("tbody"), 50, tableRow);

function filterRows() {
  const [kind, text] = [show.value, folded(search.value.trim())];
  if (text) searchable ??= data.ids.map((id, row) => folded([id, data.labels?.[row], data.causes[row], data.reasons[row]].join("\n")));
  const listed = kind === "set" ? chosenSet : kind.startsWith("finding ") && new Set(data.review.findings[kind.slice(8)]);
  const ofKind = (row) => kind === "all" || (listed ? listed.has(row) : verdicts[row] === kind);
  const found = text ? order.filter((row) => searchable[row].includes(text)) : order;
  const elsewhere = text && found.length ? ` here. Show All to see ${grouped(found.length)}.` : "";
  showRows(found.filter(ofKind), `Nothing matches${elsewhere}`);
}

function sortBy(header) {
  const { key } = header.dataset;
  const descending = header.ariaSort ? header.ariaSort === "ascending" : DESCENDING_FIRST.includes(key);
  for (const other of headers) other.removeAttribute("aria-sort");
  header.ariaSort = descending ? "descending" : "ascending";
  order = sorted(key, descending ? -1 : 1);
  filterRows();
}

function listInTable(label, rows) {
  chosenSet = new Set(rows);
  Object.assign(show.querySelector("[value=set]"), { text: label, hidden: false, disabled: false, selected: true });
  search.value = "";
  filterRows();
  show.focus({ preventScroll: true });
  table.scrollIntoView();
}

show.onchange = filterRows;
search.oninput = () => {
  if (show.value === "set") show.value = "all"; // a button chose the set, so the reader may not know of the filter
  filterRows();
};
for (const header of headers) header.onclick = () => sortBy(header);
sortBy(table.querySelector("[data-key=score]"));
