// An image beside its heat map and its nearest references, in the galleries and enlarged.

const FIRST_CARDS = 6;
const dialog = document.querySelector("dialog");
const [NEIGHBOURS, NEIGHBOUR, ABOVE_ALL] = data.review
  ? ["Closest other images", "Other image", "every other image"]
  : ["Nearest references", "Reference", `all ${grouped(data.calibrationImages)} calibration images`];

function enlarge(row, neighbour) {
  if (dialog.open || row === null) return;
  dialog.lastElementChild.replaceChildren(enlargedCard(row, neighbour));
  dialog.showModal();
  dialog.scrollTop = 0;
}
// Not `onclick`, whose false result would cancel the Close button.
dialog.addEventListener("click", (event) => event.target === dialog && dialog.close());

const pressable = (onclick, ...children) => element("button", { type: "button", className: "opener", onclick }, ...children);
const opener = (row, ...children) => pressable(() => enlarge(row), ...children);
const captioned = (content, caption) => element("figure", {}, content, element("figcaption", {}, caption));
const absent = (text) => element("p", { className: "absent" }, text);

const labelled = (id, label) => (label && !id.startsWith(`${label}/`) ? `${id} (${label})` : id);

function facts(row) {
  if (row in data.causes) return [element("h3", {}, data.ids[row]), element("p", { className: "reason" }, data.causes[row])];
  const [reason, label] = [data.reasons[row], data.labels?.[row]];
  const [suggested, error] = data.review?.doubts[row] ?? [];
  const doubt = reason?.includes("wrong label") ? `${(100 * error).toFixed(0)}% likely to be wrong: it looks like ${suggested}` : `closer to ${suggested}`;
  const [score, pValue, uncertainty] = ["score", "p_value", "uncertainty"].map((name) => figure(columns[name][row]));
  return [
    element("div", { className: "heading" }, element("h3", {}, data.ids[row]), badge(row)),
    reason && element("p", { className: "reason" }, `Reason: ${reason}`),
    suggested && element("p", { className: "remark" }, `Labelled ${label}, but ${doubt}.`),
    reason && data.exhibits[row]?.remark && element("p", { className: "remark" }, data.exhibits[row].remark),
    element("p", { className: "muted" }, `Score ${score} · p-value ${pValue} · uncertainty ${uncertainty}`),
    label && !suggested && !data.ids[row].startsWith(`${label}/`) && element("p", { className: "muted" }, `Label: ${label}`),
    hasLowestPValue(row) && element("p", { className: "muted" }, `This is the lowest p-value there is: it scores above ${ABOVE_ALL}.`),
  ];
}

function views(row, onclick) {
  if (row in data.causes) return null;
  if (!(row in data.pictureOf)) return absent("This page holds no picture of this image.");
  const heat = data.exhibits[row]?.heat ?? null;
  const image = (caption) => picture(data.pictureOf[row], `${caption}: ${data.ids[row]}`);
  const heated = heat !== null && element("span", { className: "heated" }, image("Heat map"), picture(heat));
  return element(
    "div",
    { className: "views" },
    captioned(pressable(onclick, image("Image")), "Image"),
    heated && captioned(pressable(onclick, heated), "Heat map"),
  );
}

const comparisons = (row) => (data.review?.leaks[row] ? [data.review.leaks[row]] : (data.exhibits[row]?.neighbours ?? []));

function references(row, choose) {
  const neighbours = comparisons(row);
  const reference = (each) =>
    each.picture === null ? absent(each.id) : captioned(pressable(() => choose(each), picture(each.picture, each.id)), labelled(each.id, each.label));
  return neighbours.length ? [element("h4", {}, data.review?.leaks[row] ? "Its copy" : NEIGHBOURS), element("div", { className: "strip" }, ...neighbours.map(reference))] : [];
}

const article = (...children) => element("article", { className: "panel card" }, ...children);
const card = (row) => article(...facts(row), views(row, () => enlarge(row)), ...references(row, (each) => enlarge(row, each)), choiceControl(row));

function enlargedCard(row, chosen) {
  const shown = views(row, zoom);
  const beside = element("figure", {});
  const pictured = comparisons(row).filter((each) => each.picture !== null);
  const hint = row in data.pictureOf && element("p", { className: "muted" }, "Select a spot to magnify it.");
  const made = article(...facts(row), shown, hint, ...references(row, compareWith), choiceControl(row));

  // All the views magnify the same spot. A key has no spot, so it takes the middle.
  function zoom({ currentTarget, clientX, clientY, detail }) {
    const { left, top } = currentTarget.getBoundingClientRect();
    shown.style.setProperty("--spot", detail ? `${clientX - left}px ${clientY - top}px` : "center");
    shown.classList.toggle("zoomed");
  }

  function compareWith(neighbour) {
    const caption = `${NEIGHBOUR}: ${neighbour.id}`;
    beside.replaceChildren(pressable(zoom, picture(neighbour.picture, caption)), element("figcaption", {}, caption));
    shown.firstElementChild.after(beside);
    made.querySelectorAll(".strip .opener").forEach((button, at) => (button.ariaCurrent = pictured[at] === neighbour));
  }

  if (pictured.length) compareWith(chosen ?? pictured[0]);
  return made;
}

for (const gallery of document.querySelectorAll(".gallery")) {
  const rows = data[gallery.id];
  const cards = gallery.querySelector(".cards");
  const more = gallery.querySelector(".more");
  cards.append(...rows.slice(0, FIRST_CARDS).map((row) => card(row)));
  more.hidden = rows.length <= FIRST_CARDS;
  more.onclick = () => {
    cards.append(...rows.slice(FIRST_CARDS).map((row) => card(row)));
    cards.children[FIRST_CARDS].querySelector("button")?.focus();
    more.hidden = true;
  };
}
