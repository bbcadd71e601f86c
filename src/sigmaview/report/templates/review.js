// An audit's findings, a section for each name. There may be thousands of sets, and thousands of images in one.

const FIRST_MEMBERS = 6;

function member(row) {
  const caption = labelled(data.ids[row], data.labels?.[row]);
  const shown = row in data.pictureOf ? captioned(opener(row, picture(data.pictureOf[row], data.ids[row])), caption) : absent(caption);
  return element("div", {}, shown, choiceControl(row));
}

function copySet([index, [rows, why]]) {
  const name = `Set ${grouped(index + 1)}`;
  const list = element("button", { type: "button", onclick: () => listInTable(name, rows) }, "List in table");
  const labels = new Set(rows.map((row) => data.labels?.[row]).filter(Boolean));
  return article(
    element("div", { className: "heading" }, element("h3", {}, `${name}: ${grouped(rows.length)} images`), list),
    element("p", { className: "remark" }, `The first is the one to keep: ${why}.`),
    labels.size > 1 && element("p", { className: "reason" }, `Their labels differ: ${[...labels].join(", ")}`),
    element("div", { className: "members" }, ...rows.slice(0, FIRST_MEMBERS).map(member)),
    rows.length > FIRST_MEMBERS && element("p", { className: "muted" }, `and ${grouped(rows.length - FIRST_MEMBERS)} more`),
  );
}

if (data.review) {
  // A section's buttons lift only its own finding.
  const lifted = (row, name) => (data.reasons[row] ?? name).split("; ").every((each) => each.startsWith(name)) && { keep: true };
  const actions = {
    keep: lifted,
    drop: () => ({ keep: false }),
    relabel: (row, name) => ({ ...lifted(row, name), label: data.review.doubts[row][0] }),
  };
  for (const section of document.querySelectorAll("[data-finding]")) {
    const name = section.dataset.finding;
    const rows = data.review.findings[name];
    const [items, build] = name === "copy" ? [[...data.review.sets.entries()], copySet] : [rows, (row) => card(row)];
    paged(section, section.querySelector(".cards"), 12, build)(items);
    for (const button of section.querySelectorAll(".heading > .choices button")) button.onclick = () => choose(rows, (row) => actions[button.name](row, name));
    show.append(new Option(section.querySelector("h2").textContent, `finding ${name}`));
  }
  const known = [...knownLabels].filter(Boolean).sort();
  document.getElementById("labels").append(...known.slice(0, 5000).map((label) => new Option(label)));
  document.querySelector("#saving [name=save]").onclick = saveManifest;
  document.querySelector("#saving [name=reset]").onclick = () => {
    if (!choices.size || confirm(`Undo your choices for ${grouped(choices.size)} image(s)?`)) choices.clear();
    showChoices();
  };
  showChoices();
}
