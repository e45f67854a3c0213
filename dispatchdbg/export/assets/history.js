// The loss, gradients, parameters and modules' outputs by step, and the table of one step's tensors.

const HISTORY = DATA.history;
const ROLES = new Map([["loss", "Loss"], ["gradient", "Gradients"], ["parameter", "Parameters"], ["activation", "Module outputs"]]);
const CHART = { left: 52, right: 12, top: 22, height: 112 };
const MOST_LINES = 400;

for (const series of HISTORY.series) {
  const cells = series.cells.map(([step, value, min, max, nan, inf, index, line]) => {
    const peak = typeof min === "number" && typeof max === "number" ? Math.max(-min, max) : null;
    // An Inf in a module's output may be a mask.
    return { step, value, min, max, nan, inf, index, line, peak, faulty: nan > 0 || (inf > 0 && series.role !== "activation") };
  });
  cells.forEach((cell, at) => Object.assign(cell, { before: cells[at - 1] }));
  series.byStep = new Map(cells.map((cell) => [cell.step, cell]));
}

function scaleFor(values) {
  const positive = values.filter((value) => value > 0);
  const isWide = positive.length > 0 && Math.min(...values) >= 0 && Math.max(...positive) > 30 * Math.min(...positive);
  return isWide ? logScale(positive, usualOf(positive)) : linearScale(values.length ? values : [0]);
}

function curvePicture(series, width, chosen) {
  const [first, last] = [HISTORY.steps[0], HISTORY.steps.at(-1)];
  const right = width - CHART.right, bottom = CHART.top + CHART.height;
  const x = (step) => +(CHART.left + ((step - first) / (last - first)) * (right - CHART.left)).toFixed(1);
  const cells = [...series.byStep.values()];
  const lines = series.role === "loss" ? ["value"] : ["peak", "value"];
  const isDrawn = (cell, name) => typeof cell[name] === "number" && !(series.role === "activation" && isMask(cell));
  const drawn = (name) => cells.filter((cell) => isDrawn(cell, name));
  const scale = scaleFor(cells.flatMap((cell) => lines.filter((name) => isDrawn(cell, name)).map((name) => cell[name])));
  const y = (value) => +(bottom - CHART.height * scale.share(value)).toFixed(1);
  const held = series.byStep.get(chosen);
  const marks = HISTORY.marks.filter(([step]) => first <= step && step <= last);
  const picture = svg("svg", { width, height: bottom + 20, role: "img", "aria-label": `${ROLES.get(series.role)} by step` },
    gridLines(scale, CHART.left, right, CHART.top, CHART.height),
    marks.map(([step, text], at) => {
      const isLeft = x(step) > right - 80 || (marks[at + 1]?.[0] > step && x(step) > CHART.left + 70);
      return svg("g", { class: "mark" },
        svg("line", { x1: x(step), x2: x(step), y1: 4, y2: bottom }),
        at < 2 && svg("text", { x: x(step) + (isLeft ? -4 : 4), y: 11, "text-anchor": isLeft ? "end" : "start" }, text));
    }),
    lines.map((name) => svg("polyline", { class: `line ${name}`, points: drawn(name).map((cell) => `${x(cell.step)},${y(cell[name])}`).join(" ") })),
    cells.filter((cell) => cell.faulty).map((cell) => svg("rect", { class: "nonfinite", x: x(cell.step) - 1.5, y: CHART.top - 7, width: 3, height: 6 })),
    svg("line", { class: "cursor", x1: x(chosen), x2: x(chosen), y1: CHART.top, y2: bottom }),
    held && isDrawn(held, "value") && svg("circle", { class: "chosen", cx: x(chosen), cy: y(held.value), r: 3 }),
    svg("text", { x: CHART.left, y: bottom + 16 }, `step ${first}`),
    svg("text", { x: right, y: bottom + 16, "text-anchor": "end" }, `step ${last}`));
  const tip = el("div.tip", { hidden: "" });
  const nearest = (event) => {
    const at = event.clientX - picture.getBoundingClientRect().left;
    return cells.reduce((best, cell) => (Math.abs(x(cell.step) - at) < Math.abs(x(best.step) - at) ? cell : best));
  };
  if (cells.length) fill(picture, {
    click: (event) => Object.assign(location, { hash: `step=${nearest(event).step}` }),
    pointerleave: () => Object.assign(tip, { hidden: true }),
    pointermove: (event) => {
      const cell = nearest(event);
      Object.assign(tip, { hidden: false, textContent: [`step ${cell.step}`, figure(cell.value), nonFinite(cell)].filter(Boolean).join(" \u00b7 ") });
      tip.style.left = `${Math.max(Math.min(x(cell.step), right - tip.offsetWidth), 0)}px`;
    },
  }, []);
  return [picture, tip];
}

const isMask = (cell) => DATA.masks.some((mask) => Math.abs(cell.min / mask - 1) < 0.005);
const nonFinite = (cell) => [cell.nan && `${whole(cell.nan)} NaN`, cell.inf && `${whole(cell.inf)} Inf`].filter(Boolean).join(", ");

/** How many times the largest element has grown since the last step before this one that the page holds. */
function growth(cell) {
  if (cell.faulty && !cell.before?.faulty) return Infinity;
  return cell.peak > 0 && cell.before?.peak > 0 ? cell.peak / cell.before.peak : 1;
}

function stepLine(series, cell, plotSeries) {
  const line = HISTORY.lines[cell.line], grown = growth(cell);
  return el("tr", { class: cell.faulty && "faulty", click: (event) => event.target.closest("a") || plotSeries(series) },
    el("td.name", { title: series.name }, series.name), el("td", series.role),
    [cell.min, cell.max, cell.value].map((value) => el("td.number", figure(value))),
    el("td", { class: grown >= 10 ? "number grown" : "number" }, nonFinite(cell) || (grown >= 2 && `\u00d7${figure(+grown.toPrecision(2))}`)),
    el("td.source", { title: line?.source }, opLink(cell.index), " ", line?.place, " ", line && el("code", line.source)));
}

function historyCard() {
  const leading = HISTORY.series.filter((series) => series.leads);
  if (HISTORY.steps.length < 2) return { node: null, draw() {}, choose() {} };
  const plotted = new Map([...ROLES.keys()].map((role) => [role, leading.find((series) => series.role === role)]).filter(([, series]) => series));
  const charts = el("div.curves"), body = el("tbody"), title = el("h3"), count = el("span.muted.count");
  const search = el("input", { type: "search", placeholder: "Search name or role", "aria-label": "Search tensors", input: list });
  const move = (by) => () => Object.assign(location, { hash: `step=${HISTORY.steps[HISTORY.steps.indexOf(chosen) + by] ?? chosen}` });
  let chosen = HISTORY.marks.map(([step]) => step).find((step) => HISTORY.steps.includes(step)) ?? HISTORY.detailed.at(-1), drawn = 0;

  function draw() {
    drawn = charts.clientWidth;
    const width = Math.max(drawn > 760 && plotted.size > 1 ? Math.floor((drawn - 24) / 2) : drawn, 240);
    charts.replaceChildren(...[...plotted].map(([role, series]) => el("figure.curve", { "data-role": role },
      el("figcaption", el("b", ROLES.get(role)), series.name !== "loss" && el("span.path", series.together ? "all together" : series.name),
        role !== "loss" && el("span.legend", el("span.key.peak", "largest"), el("span.key.mean", "mean magnitude"))),
      el("div.plot", curvePicture(series, width, chosen)))));
  }

  function list() {
    const words = search.value.toLowerCase().split(/\s+/);
    const found = HISTORY.series.filter((series) => series.byStep.has(chosen) && words.every((word) => `${series.name} ${series.role}`.toLowerCase().includes(word)));
    // After the loss and the totals come the tensors that jumped, in the order of the ops that wrote them.
    const rank = (series) => (series.leads ? -2 : growth(series.byStep.get(chosen)) >= 10 ? series.byStep.get(chosen).index : Number.MAX_SAFE_INTEGER);
    const plotSeries = (series) => plotted.set(series.role, series) && draw();
    body.replaceChildren(...found.sort((a, b) => rank(a) - rank(b)).slice(0, MOST_LINES).map((series) => stepLine(series, series.byStep.get(chosen), plotSeries)));
    title.textContent = `Step ${chosen}`;
    const near = HISTORY.detailed.reduce((best, step) => (Math.abs(step - chosen) < Math.abs(best - chosen) ? step : best));
    count.replaceChildren();
    fill(count, {}, near === chosen
      ? [found.length > MOST_LINES ? `the first ${MOST_LINES} of ` : "", counted(found.length, "tensor"), "; click one to plot it"]
      : ["only the totals; the page has each tensor in ", el("a", { href: `#step=${near}` }, `step ${near}`)]);
  }

  function choose(step) {
    if (!HISTORY.steps.includes(step)) return;
    chosen = step;
    draw();
    list();
  }

  const headings = [["name"], ["role"], ["min", "number"], ["max", "number"], ["mean |x|", "number"], ["jump", "number"], ["written by"]];
  const { steps, series } = HISTORY.totals;
  const parts = [HISTORY.steps.length < steps && `the worst ${whole(HISTORY.steps.length)} of ${counted(steps, "step")}`,
    HISTORY.series.length < series && `${whole(HISTORY.series.length)} of ${whole(series)} series`];
  const node = card(DATA.shown ? `History of ${DATA.shown}` : "History", el("span.muted.extent", parts.filter(Boolean).join(", ")), charts,
    el("div.step",
      el("header", title, el("div.stepper", el("button", { click: move(-1), "aria-label": "Previous step" }, "\u2190"), el("button", { click: move(1), "aria-label": "Next step" }, "\u2192")), count, search),
      el("div.tensors", el("table", el("thead", el("tr", headings.map(([text, kind]) => el("th", { class: kind }, text)))), body))));
  new ResizeObserver(() => charts.clientWidth !== drawn && draw()).observe(charts);
  return { node, draw: () => choose(chosen), choose };
}
