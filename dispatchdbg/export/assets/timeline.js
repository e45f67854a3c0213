// Error, magnitude and the streams' lanes, over one axis of events.

const LEFT = 168, RIGHT = 16, PLOT = 104, GAP = 26, LANE = 32, TOP = 26;
const ACTIVITIES = [[1, "compute"], [2, "upload"], [4, "download"], [16, "record"], [8, "wait"]];

function plot(frame, top, title, unit, points, kind, limit) {
  const values = points.map(([, value]) => value).filter((value) => value !== "inf");
  if (limit || !values.length) values.push(1);
  const scale = logScale(values, limit ? 1 : usualOf(values));
  const y = (value) => top + PLOT * (1 - scale.share(value));
  const parts = [svg("text", { class: "title", x: 0, y: top + 12 }, title), gridLines(scale, LEFT, frame.right, top, PLOT)];
  unit.forEach((line, n) => parts.push(svg("text", { x: 0, y: top + 28 + 14 * n }, line)));
  if (limit) {
    parts.push(svg("line", { class: "limit", x1: LEFT, x2: frame.right, y1: y(1), y2: y(1) }));
  }
  if (kind === "magnitude" && points.length) {
    const line = points.map(([index, value]) => `${frame.x(index)},${y(value)}`);
    const floor = (point) => `${frame.x(point[0])},${top + PLOT}`;
    parts.push(svg("polygon", { class: "area", points: [floor(points[0]), ...line, floor(points.at(-1))].join(" ") }));
    parts.push(svg("polyline", { class: "line", points: line.join(" ") }));
    return parts;
  }
  for (const [index, value] of points) {
    const over = value === "inf" || (limit && value > 1);
    const r = over ? 3.5 : points.length > 300 ? 1.5 : 2.5;
    parts.push(svg("circle", { class: over ? "dot over" : "dot", cx: frame.x(index), cy: y(value), r }));
  }
  return parts;
}

function lane(frame, view, row, top) {
  const parts = [
    svg("text", { class: "title", x: 0, y: top + (row.stream ? 11 : 17) }, row.device.slice(0, 20)),
    row.stream && svg("text", { x: 0, y: top + 24 }, row.stream),
    svg("rect", { class: "track", x: LEFT, y: top + 2, width: frame.right - LEFT, height: LANE - 8, rx: 4 }),
  ];
  const step = (frame.right - LEFT) / view.columns;
  for (const [bit, name] of ACTIVITIES) {
    const width = name === "compute" ? (step > 3 ? step - 1 : step) : Math.max(step - 1, 2);
    const inset = name === "compute" ? 7 : 2;
    const boxes = row.cells.map((cell, at) =>
      cell & bit ? `M${LEFT + at * step} ${top + inset}h${width}v${LANE - 4 - 2 * inset}h${-width}z` : "");
    if (boxes.some(Boolean)) parts.push(svg("path", { class: name, d: boxes.join("") }));
  }
  return parts;
}

function link(frame, kind, [from, fromLane, to, toLane]) {
  const [y1, y2] = [frame.lanes.get(fromLane), frame.lanes.get(toLane)];
  if (y1 === undefined || y2 === undefined || !frame.holds(from) || !frame.holds(to)) return null;
  const [x1, x2] = [frame.x(from), frame.x(to)];
  const middle = y1 === y2 ? y1 - LANE : (y1 + y2) / 2;
  return svg("g", { class: `link ${kind}` },
    svg("path", { d: `M${x1} ${y1}C${x1} ${middle} ${x2} ${middle} ${x2} ${y2}` }),
    kind === "race" && svg("circle", { cx: x1, cy: y1, r: 4.5 }),
    svg("circle", { cx: x2, cy: y2, r: kind === "race" ? 4.5 : 2.5 }));
}

function races() {
  return DATA.findings.filter((finding) => finding.kind === "race" && finding.index !== null).flatMap((finding) =>
    finding.related.filter((place) => place.index !== null && place.role === "conflict")
      .map((place) => [place.index, place.lane, finding.index, finding.lane]));
}

function markers(frame, bottom) {
  const found = DATA.findings.filter((finding) => finding.index !== null && frame.holds(finding.index));
  return found.map((finding, number) => {
    const x = frame.x(finding.index);
    const text = `op ${finding.index} \u00b7 ${finding.kind}`;
    const width = 6.4 * text.length + 14;
    const left = Math.min(Math.max(x - width / 2, LEFT), frame.right - width);
    return svg("g", { class: "marker" },
      svg("line", { x1: x, x2: x, y1: number ? TOP : 18, y2: bottom }),
      number === 0 && svg("rect", { x: left, y: 0, width, height: 18, rx: 9 }),
      number === 0 && svg("text", { x: left + width / 2, y: 13, "text-anchor": "middle" }, text));
  });
}

function chart(view, width) {
  const right = width - RIGHT, span = view.last - view.first + 1;
  const frame = {
    right, lanes: new Map(),
    x: (index) => +(LEFT + ((index - view.first + 0.5) / span) * (right - LEFT)).toFixed(1),
    holds: (index) => view.first <= index && index <= view.last,
  };
  const parts = [];
  let top = TOP;
  if (view.error.length) {
    const unit = DATA.shown ? ["relative, between", "the two runs"] : ["over what", "rounding allows"];
    parts.push(plot(frame, top, "Error", unit, view.error, "error", !DATA.shown));
    top += PLOT + GAP;
  }
  if (view.magnitude.length || view.nonfinite.length || view.masked.length) {
    parts.push(plot(frame, top, "Magnitude", ["largest element", "of each output"], view.magnitude, "magnitude"));
    for (const kind of ["masked", "nonfinite"]) {
      parts.push(view[kind].map((index) => svg("rect", { class: kind, x: frame.x(index) - 1.5, y: top - 6, width: 3, height: 6 })));
    }
    top += PLOT + GAP;
  }
  for (const row of view.lanes) {
    parts.push(lane(frame, view, row, top));
    frame.lanes.set(row.id, top + LANE / 2 - 2);
    top += LANE;
  }
  const ticks = view.steps.filter(([index]) => frame.x(index) > LEFT + 70 && frame.x(index) < right - 130);
  const axis = [
    ticks.map(([index, step]) => [
      svg("line", { class: "grid", x1: frame.x(index), x2: frame.x(index), y1: TOP, y2: top + 14 }),
      svg("text", { x: frame.x(index) + 4, y: top + 12 }, `step ${step}`),
    ]),
    svg("text", { x: LEFT, y: top + 12 }, `op ${view.first}`),
    svg("text", { x: right, y: top + 12, "text-anchor": "end" }, `op ${view.last}`),
  ];
  const cursor = svg("line", { class: "cursor", y1: TOP, y2: top, visibility: "hidden" });
  const picture = svg("svg", { width, height: top + 18, role: "img", "aria-label": "Error, magnitude and streams over the ops" },
    axis, parts, markers(frame, top), view.waits.map((wait) => link(frame, "ordered", wait)),
    races().map((race) => link(frame, "race", race)), cursor);
  return pointable(picture, cursor, frame, view);
}

/** Pointing reads out the nearest op, and a click opens it, or the nearest that the table holds. */
function pointable(picture, cursor, frame, view) {
  const [errors, sizes] = [new Map(view.error), new Map(view.magnitude)];
  const known = [...new Set([...errors.keys(), ...sizes.keys(), ...ROWS.keys()])].filter(frame.holds);
  const tip = el("div.tip", { hidden: "" });
  let nearest = null;
  picture.addEventListener("pointermove", (event) => {
    const x = event.clientX - picture.getBoundingClientRect().left;
    if (!known.length) return;
    nearest = known.reduce((best, index) => (Math.abs(frame.x(index) - x) < Math.abs(frame.x(best) - x) ? index : best));
    fill(cursor, { x1: frame.x(nearest), x2: frame.x(nearest), visibility: "visible" }, []);
    const facts = [`op ${nearest}`, ROWS.get(nearest)?.op, errors.has(nearest) && `error ${figure(errors.get(nearest))}`,
      sizes.has(nearest) && `magnitude ${figure(sizes.get(nearest))}`];
    tip.textContent = facts.filter(Boolean).join(" \u00b7 ");
    tip.hidden = false;
    tip.style.left = `${Math.max(Math.min(frame.x(nearest), frame.right - tip.offsetWidth), 0)}px`;
  });
  picture.addEventListener("pointerleave", () => {
    tip.hidden = true;
    cursor.setAttribute("visibility", "hidden");
  });
  picture.addEventListener("click", () => {
    if (nearest === null || !ROWS.size) return;
    location.hash = `op=${[...ROWS.keys()].reduce((best, index) => (Math.abs(index - nearest) < Math.abs(best - nearest) ? index : best))}`;
  });
  return [picture, tip];
}

function legend(view) {
  const present = view.lanes.flatMap((row) => row.cells).reduce((all, cell) => all | cell, 0);
  const keys = ACTIVITIES.filter(([bit]) => present & bit).map(([, name]) => [name, name === "record" ? "event recorded" : name]);
  if (races().length) keys.push(["all", "race"]);
  if (view.nonfinite.length) keys.push(["nonfinite", "NaN or Inf"]);
  if (view.masked.length) keys.push(["masked", "a mask, or another deliberate Inf or NaN"]);
  if (view.error.length && !DATA.shown) keys.push(["limit", "the limit of rounding"]);
  const none = DATA.shown ? "No op has a measurable error between the runs." : "No error was measured: that takes a replay or --shadow.";
  return el("div.legend", keys.map(([name, text]) => el(`span.key.${name}`, text)), !view.error.length && el("span", none));
}

function timelineCard() {
  const body = el("div.chart");
  let current = DATA.views[0], drawn = 0;
  const buttons = DATA.views.map((view) => el("button", { click: () => draw(view) }, view.title));
  function draw(view) {
    [current, drawn] = [view, body.clientWidth];
    buttons.forEach((button, at) => button.setAttribute("aria-pressed", DATA.views[at] === view));
    body.replaceChildren(...chart(view, Math.max(drawn, 560)), legend(view));
  }
  new ResizeObserver(() => body.clientWidth !== drawn && draw(current)).observe(body);
  const title = DATA.shown ? `Timeline of ${DATA.shown}` : "Timeline";
  return { node: card(title, buttons.length > 1 && el("div.switch", buttons), body), draw: () => draw(current) };
}
