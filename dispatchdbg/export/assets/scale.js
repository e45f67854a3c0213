// Vertical axes. Each gives `share`, from a value to its height between 0 and 1, and its `ticks`.

const WIDEST_PLAIN_AXIS = 9; // powers of ten
const LEAST_TICK_GAP = 0.17;

/** Logarithmic. Where a run blows up, the powers far from `usual` are squeezed, so that its first jump still shows. */
function logScale(values, usual) {
  const logs = values.map(Math.log10);
  const high = Math.floor(Math.max(...logs, -320)) + 1;
  const low = Math.min(Math.floor(Math.min(...logs)), high - 1);
  const centre = Math.round(Math.log10(usual));
  const bend = high - low > WIDEST_PLAIN_AXIS ? (power) => Math.asinh((power - centre) / 1.5) : (power) => power;
  const height = (power) => (bend(Math.max(power, low)) - bend(low)) / (bend(high) - bend(low));
  const powers = Array.from({ length: high - low + 1 }, (_, at) => low + at);
  const kept = [];
  for (const power of [high, low, ...powers.sort((a, b) => Math.abs(a - centre) - Math.abs(b - centre))]) {
    if (kept.every((other) => Math.abs(height(other) - height(power)) >= LEAST_TICK_GAP)) kept.push(power);
  }
  return {
    share: (value) => (value === "inf" ? 1 : height(Math.log10(Math.max(value, 0)))),
    ticks: kept.map((power) => [height(power), power ? `1e${power}` : "1"]),
  };
}

function linearScale(values) {
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const rough = (most / 3 - least / 3) || Math.abs(most) / 3 || 1;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((times) => times * unit >= rough * 0.999);
  const first = Math.floor(least / step), count = Math.max(Math.ceil(most / step) - first, 1);
  return {
    share: (value) => (value === "inf" ? 1 : (value / step - first) / count),
    ticks: Array.from({ length: count + 1 }, (_, at) => [at / count, figure(+((first + at) * step).toPrecision(6))]),
  };
}

/** The middle value of the first third: what a run was like before anything went wrong. */
function usualOf(values) {
  const early = values.slice(0, Math.ceil(values.length / 3)).sort((a, b) => a - b);
  return early[early.length >> 1];
}

function gridLines(scale, left, right, top, height) {
  return scale.ticks.map(([share, text]) => {
    const y = top + height * (1 - share);
    return [
      svg("line", { class: "grid", x1: left, x2: right, y1: y, y2: y }),
      svg("text", { x: left - 8, y: y + 4, "text-anchor": "end" }, text),
    ];
  });
}
