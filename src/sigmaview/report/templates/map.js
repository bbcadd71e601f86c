// The embeddings as points on a canvas.

function drawMap(plot) {
  const [canvas, cursor, tip] = plot.children;
  const { x, y, score } = columns;
  const REACH = 14; // pixels between the pointer and a point that still count as pointing at it
  const CROWD = 5000;
  const LARGE_PRIME = 15485863; // as a stride, it visits every row once
  const rows = everyRow.filter((row) => !Number.isNaN(x[row]));
  const extent = (values) => rows.reduce((most, row) => Math.max(most, Math.abs(values[row])), 1e-6);
  const [extentX, extentY] = [extent(x), extent(y)];
  let width, height, scale, strangestFirst;
  let current = null;
  const left = (row) => width / 2 + x[row] * scale;
  const top = (row) => height / 2 - y[row] * scale;

  function paint() {
    ({ clientWidth: width, clientHeight: height } = canvas);
    scale = Math.min((width / 2 - REACH) / extentX, (height / 2 - REACH) / extentY);
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    const style = getComputedStyle(canvas);
    const colours = { passed: style.getPropertyValue("--passed"), flagged: style.getPropertyValue("--flagged") };
    const radius = rows.length > 500 ? 2.2 : 3.5;
    const crowded = rows.length > CROWD;
    // Thousands of marks on top would paint a crowd red. They then take their turn among the specks, in a
    // scattered order that shows their true share, and only those with a picture are marked.
    const marked = data.flagged.length > CROWD / 5 && crowded ? data.flagged.filter((row) => data.exhibits[row]) : data.flagged;
    pen.globalAlpha = 0.55;
    for (let turn = 0; turn < rows.length; turn++) {
      const row = rows[(turn * LARGE_PRIME) % rows.length];
      pen.fillStyle = colours[verdicts[row]];
      if (crowded) {
        pen.fillRect(left(row) - 1, top(row) - 1, 2, 2); // far quicker than a path
      } else {
        pen.beginPath();
        pen.arc(left(row), top(row), radius, 0, 2 * Math.PI);
        pen.fill();
      }
    }
    Object.assign(pen, { globalAlpha: 1, fillStyle: colours.flagged, strokeStyle: style.backgroundColor, lineWidth: 0.7 });
    for (const row of marked) {
      const [cx, cy, tipToCentre] = [left(row), top(row), radius + 2.5];
      pen.beginPath();
      for (const [dx, dy] of [[1, 0], [0, 1], [-1, 0], [0, -1]]) pen.lineTo(cx + dx * tipToCentre, cy + dy * tipToCentre);
      pen.closePath();
      pen.fill();
      pen.stroke();
    }
    placeTip();
  }

  function nearest({ offsetX, offsetY }) {
    let [best, least] = [null, Infinity];
    for (const row of rows) {
      const distance = (left(row) - offsetX) ** 2 + (top(row) - offsetY) ** 2;
      if (distance > REACH ** 2) continue;
      // In a crowd, a point with a picture would otherwise be all but impossible to hit.
      const cost = data.exhibits[row] ? distance / 4 - 1 : distance;
      if (cost < least) [best, least] = [row, cost];
    }
    return best;
  }

  function point(row) {
    if (row === current) return;
    current = row;
    cursor.hidden = tip.hidden = row === null;
    if (row === null) return;
    tip.replaceChildren(
      data.exhibits[row] ? picture(data.exhibits[row].picture) : "",
      element("b", {}, data.ids[row]),
      `${VERDICT_LABELS[verdicts[row]]}, score ${figure(score[row])}`,
    );
    placeTip();
  }

  function placeTip() {
    if (current === null) return;
    const [cx, cy] = [left(current), top(current)];
    const beside = (at, size, room) => Math.max(0, Math.min(room - size, at < room / 2 ? at + REACH : at - REACH - size));
    cursor.style.translate = `${cx}px ${cy}px`;
    tip.style.translate = `${beside(cx, tip.offsetWidth, width)}px ${beside(cy, tip.offsetHeight, height)}px`;
  }

  canvas.onpointermove = canvas.onpointerdown = (event) => point(nearest(event));
  canvas.onpointerleave = (event) => event.pointerType === "mouse" && point(null);
  canvas.onblur = () => point(null);
  canvas.onclick = () => enlarge(current);
  canvas.onkeydown = (event) => {
    const step = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 }[event.key];
    if (step) {
      strangestFirst ??= rows.slice().sort((a, b) => score[b] - score[a]);
      point(strangestFirst[Math.max(0, strangestFirst.indexOf(current) + step)] ?? current);
    } else if (event.key === "Enter") enlarge(current);
    else if (event.key === "Escape") point(null);
    else return;
    event.preventDefault();
  };
  new ResizeObserver(paint).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").onchange = paint;
}

document.querySelectorAll("#map .plot").forEach(drawMap);
