// The searchable table of ops, and the pane that leads from a tensor to the op that made it.

const READERS = new Map();
for (const row of DATA.rows) {
  for (const from of new Set(row.inputs.map((input) => input.from))) {
    if (!READERS.has(from)) READERS.set(from, []);
    READERS.get(from).push(row.index);
  }
}

const namedLink = (index) => opLink(index, [`op ${index}`, ROWS.get(index)?.op].filter(Boolean).join(" "));

function tensorLine(tensor) {
  const origin = "from" in tensor && (tensor.from === null ? "from outside the trace" : ["from ", namedLink(tensor.from)]);
  return el("li", el("span.name", tensor.name), el("code", tensor.type), [origin, tensor.values].map((text) => text && el("div.muted", text)));
}

function opPane(row) {
  const group = (title, items) => items.length > 0 && [el("h4", title), el("ul", items)];
  const tags = [row.device, row.module && `in ${row.module}`, `step ${row.step}`, row.phase, ...row.remarks];
  const other = DATA.shown === "A" ? "B" : "A";
  return [
    el("h3", el("span.muted", `op ${row.index} `), row.op),
    el("div.where", el("span.path", row.place), tags.map((tag) => tag && el("span.tag", tag))),
    row.source && el("div.code", el("code", row.source)),
    row.arguments && el("p.arguments", row.arguments),
    row.forward !== null && el("p.muted", "the backward of ", namedLink(row.forward)),
    group("Reads", row.inputs.map(tensorLine)),
    group("Writes", row.outputs.map(tensorLine)),
    row.partner && group(`In ${other}: op ${row.partner.index} ${row.partner.op}`, row.partner.outputs.map(tensorLine)),
    group("Read by", (READERS.get(row.index) ?? []).slice(0, 12).map((index) => el("li", namedLink(index)))),
    row.more && el("p.muted", "Only the first tensors are listed."),
  ];
}

function opsCard() {
  const faulty = new Set(DATA.findings.map((finding) => finding.index));
  const lines = new Map(DATA.rows.map((row) => {
    const output = (row.outputs.find((tensor) => /^\d/.test(tensor.name)) ?? row.outputs[0])?.type;
    const node = el("tr", { "data-index": row.index, class: faulty.has(row.index) && "faulty" },
      el("td.number", opLink(row.index, String(row.index))), el("td.name", row.op), el("td", { title: output }, output), el("td", { title: row.module }, row.module),
      el("td", row.place), el("td.number", figure(row.error)));
    const words = [row.index, row.op, ...[...row.inputs, ...row.outputs].map((tensor) => tensor.type.split(" (")[1]), output, row.module, row.place, row.source, row.phase, row.device, ...row.remarks];
    return [row.index, { node, text: words.join(" ").toLowerCase() }];
  }));
  const count = el("span.muted.count");
  const search = el("input", { type: "search", placeholder: "Search op, name, line or shape", "aria-label": "Search ops", input: filter });
  const headings = [["op", "number"], ["name"], ["output"], ["module"], ["line"], ["error", "number"]];
  const open = (event) => {
    const index = event.target.closest("tr").dataset.index;
    if (index) location.hash = `op=${index}`;
  };
  const scroller = el("div.rows", el("table",
    el("thead", el("tr", headings.map(([text, kind]) => el("th", { class: kind }, text)))),
    el("tbody", { click: open }, [...lines.values()].map((line) => line.node))));
  const pane = el("aside.pane", el("p.muted", "Choose an op to see where its inputs came from."));
  const node = card(DATA.shown ? `Ops of ${DATA.shown}` : "Ops", [count, search], el("div.split", scroller, pane));
  let chosen = null;

  function filter() {
    const words = search.value.toLowerCase().split(/\s+/);
    let shown = 0;
    for (const line of lines.values()) {
      line.node.hidden = !words.every((word) => line.text.includes(word));
      shown += !line.node.hidden;
    }
    const part = DATA.rows.length < DATA.totals.ops;
    const all = part ? `${whole(lines.size)} of ${counted(DATA.totals.ops, "op")}: those near a finding or an end, or in a chart` : counted(lines.size, "op");
    count.textContent = search.value ? `${whole(shown)} of ${whole(lines.size)} match` : all;
  }

  function choose(index, reveal) {
    if (!lines.has(index)) return;
    chosen?.removeAttribute("aria-current");
    chosen = lines.get(index).node;
    chosen.setAttribute("aria-current", "true");
    if (chosen.hidden) {
      search.value = "";
      filter();
    }
    pane.replaceChildren();
    fill(pane, {}, opPane(ROWS.get(index)));
    const offset = chosen.offsetTop - scroller.scrollTop;
    if (offset < 40 || offset > scroller.clientHeight - 40) scroller.scrollTop = chosen.offsetTop - scroller.clientHeight / 2;
    if (reveal) node.scrollIntoView({ block: "nearest" });
  }

  filter();
  return { node, choose };
}
