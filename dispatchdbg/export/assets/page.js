// The page as a whole.

function masthead() {
  const toggle = () => {
    const dark = getComputedStyle(document.documentElement).colorScheme === "dark";
    document.documentElement.dataset.theme = dark ? "light" : "dark";
  };
  const names = DATA.traces.map((path, at) => el("span.path", DATA.shown && el("b", `${"AB"[at]} `), path));
  const verdict = DATA.verdict === "found" ? counted(DATA.totals.findings, "finding") : DATA.verdict;
  return el("header.masthead",
    el("h1", "dispatch", el("span", "dbg")), names, el("span.verdict", { "data-verdict": DATA.verdict }, verdict),
    el("button.theme", { click: toggle, title: "Switch between light and dark", "aria-label": "Switch between light and dark" }));
}

function coverageCard() {
  return card("What was checked", null,
    el("p", DATA.summary), DATA.notes.map((note) => remark("note", note)),
    DATA.next && remark("next", el("code", DATA.next)));
}

function environmentCard() {
  const differs = ([, a, b]) => DATA.shown && a !== b && a !== null && b !== null;
  const rows = [...DATA.environment].sort((left, right) => differs(right) - differs(left)).map((fact) =>
    el("tr", { class: differs(fact) && "differs" }, el("th", fact[0]), fact.slice(1).map((value) => el("td", value ?? "\u2013"))));
  const heading = DATA.shown && el("thead", el("tr", el("th"), el("th", "A"), el("th", "B")));
  return card("Environment", null, el("table.facts", heading, el("tbody", rows)));
}

const charts = historyCard();
const timeline = timelineCard();
const ops = opsCard();
const found = DATA.findings.length > 0;
document.title = `${DATA.traces.join(" and ")}: ${DATA.verdict} \u00b7 dispatchdbg`;
document.body.append(masthead(), el("main",
  findingCards(), !found && coverageCard(), charts.node, timeline.node, ops.node, found && coverageCard(), environmentCard(),
  el("footer.muted", `dispatchdbg ${DATA.version}`)));
charts.draw();
timeline.draw();

const wanted = (name) => Number(new RegExp(`^#${name}=(\\d+)$`).exec(location.hash)?.[1]);
function follow() {
  charts.choose(wanted("step"));
  ops.choose(wanted("op"), true);
}
addEventListener("hashchange", follow);
ops.choose(DATA.findings[0]?.index, false);
follow();
