// Live figures, as differences between the server's counters at two times.

const SHOWN_STEPS = 60;
const RECENT_STEPS = 10;

// The counters of one thing, at each refresh.
class Trail {
  samples = [];

  // `count` only rises, unless the server has restarted.
  add(count, counters) {
    if (count < this.samples.at(-1)?.count) this.samples = [];
    this.samples = [...this.samples.slice(-SHOWN_STEPS), { time: performance.now() / 1000, count, ...counters }];
  }

  // `figure(rise)` for each step, where `rise(read)` is how much the counter that `read` picks has risen.
  steps(figure) {
    return this.samples.slice(1).map((now, index) => figure((read) => read(now) - read(this.samples[index])));
  }

  recent = (read) => read(this.samples.at(-1)) - read(this.samples.slice(-RECENT_STEPS - 1)[0]);
  ever = (read) => read(this.samples.at(-1));
}

const perSecond = (read) => (rise) => rise(read) / rise((each) => each.time);

function sparkline(values) {
  const top = Math.max(...values.filter(Number.isFinite)) || 1;
  const points = values.map((value, index) => {
    const point = `${SHOWN_STEPS - values.length + index + 1} ${(28 - (26 * value) / top).toFixed(1)}`;
    if (!Number.isFinite(value)) return "";
    return Number.isFinite(values[index - 1]) ? `L${point}` : `M${point}h0`;
  });
  const frame = { viewBox: `0 0 ${SHOWN_STEPS + 1} 30`, preserveAspectRatio: "none", "aria-hidden": true };
  return svg("svg", frame, svg("path", { d: points.join("") }));
}

function tile(label, value, ...more) {
  return html("div", { class: "tile" }, html("span", { class: "soft" }, label), html("b", {}, value), ...more);
}

function liveTile(label, trail, figure, format = number) {
  return tile(label, format(figure(trail.recent)), sparkline(trail.steps(figure)));
}

const mean = (name) => (rise) => rise((each) => each[name].sum) / rise((each) => each[name].count);

// Each of a histogram's upper bounds, with the count at or below it.
function buckets(trail, name, rise) {
  return trail.ever((each) => each[name].buckets).map(([bound], index) => ({
    bound: Number(bound.replace("Inf", "Infinity")),
    total: rise((each) => each[name].buckets[index][1]),
  }));
}

function slowest(all) {
  const index = all.findIndex((bucket) => bucket.total >= 0.99 * all.at(-1).total);
  if (!all.at(-1).total) return "";
  return all[index].bound < Infinity ? `p99 ≤ ${duration(all[index].bound)}` : `p99 > ${duration(all.at(-2).bound)}`;
}

function bars(all) {
  const counts = all.map((bucket, index) => bucket.total - (all[index - 1]?.total ?? 0));
  const shown = counts.slice(0, Math.max(6, counts.findLastIndex(Boolean) + 1));
  const columns = shown.map((count, index) => {
    const [bar, bound] = [html("i", {}), all[index].bound];
    bar.style.height = `${Math.round((28 * count) / Math.max(1, ...counts))}px`;
    const label = bound < Infinity ? String(bound) : "∞";
    return html("div", { title: `${number(count)} batches of up to ${label} rows` }, bar, label);
  });
  return html("div", { class: "bars" }, columns);
}

const totals = new Trail();

function showTotals({ requests, connections }) {
  const { successes, failures, seconds } = requests;
  totals.add(successes + failures, { successes, failures, latency: { sum: seconds, count: successes + failures } });
  const refusals = Object.entries(requests.refusals).filter(([, count]) => count);
  const note = (text) => html("span", { class: "soft" }, text);
  show(byId("totals"), [
    liveTile("Answers a second", totals, perSecond((each) => each.successes)),
    liveTile("Mean latency", totals, mean("latency"), duration),
    liveTile("Failures a second", totals, perSecond((each) => each.failures)),
    tile("Answered since start", number(successes), note(`${number(connections)} connection(s) open`)),
    tile("Failed since start", number(failures), note(refusals.map(([why, count]) => `${number(count)} ${why}`).join(", "))),
  ]);
}
