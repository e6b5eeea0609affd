
const { steps, first_non_finite: diverged } = data;
const [LEFT, RIGHT, TOP, BOTTOM] = [72, 330, 8, 140];

function chart(title, value) {
  const values = steps.map(value), finite = values.filter(isNumber);
  if (!finite.length) return null;
  const [first, last] = [steps[0].step, steps.at(-1).step];
  const [low, high] = [Math.min(...finite), Math.max(...finite)];
  const isLog = low > 0 && high > 100 * low, scaled = isLog ? Math.log : Number;
  const share = (n, from, to) => (to > from ? (n - from) / (to - from) : 0.5);
  const x = (step) => LEFT + (RIGHT - LEFT) * share(step, first, last);
  const y = (n) => BOTTOM - (BOTTOM - TOP) * share(scaled(n), scaled(low), scaled(high));
  const point = (n, i) => `${isNumber(values[i - 1]) ? "L" : "M"}${x(steps[i].step)} ${y(n)}h0`;
  const level = (n) => [
    h("line", { class: "grid", x1: LEFT, x2: RIGHT, y1: y(n), y2: y(n) }),
    h("text", { x: LEFT - 5, y: y(n) + 4, "text-anchor": "end" }, figure(n)),
  ];
  const dot = h("circle", { r: 0, fill: "currentColor" }), at = diverged && x(diverged.step);
  const svg = h("svg", { viewBox: "0 0 340 160", role: "img", "aria-label": title },
    [low, isLog ? Math.sqrt(low * high) : (low + high) / 2, high].flatMap(level),
    h("text", { x: LEFT, y: 156 }, count(first)),
    h("text", { x: RIGHT, y: 156, "text-anchor": "end" }, count(last)),
    diverged && h("line", { class: "marked", x1: at, x2: at, y1: 0, y2: BOTTOM + 4 }),
    h("path", { class: "curve", d: values.map((n, i) => (isNumber(n) ? point(n, i) : "")).join("") }),
    dot);
  const readout = h("p", { class: "readout", role: "status" });
  const nearest = (place) => {
    const gaps = steps.map(({ step }) => Math.abs(x(step) - 340 * place));
    return gaps.indexOf(Math.min(...gaps));
  };
  pointable(svg, steps.length, 1, (i) => {
    const circle = isNumber(values[i]) ? { cx: x(steps[i].step), cy: y(values[i]), r: 3.5 } : { r: 0 };
    for (const name in circle) dot.setAttribute(name, circle[name]);
    readout.textContent = `step ${count(steps[i].step)}: ${figure(values[i], 5) || "not known"}`;
  }, nearest);
  const scale = isLog && h("span", { class: "dim" }, " (log scale)");
  return h("div", {}, h("p", {}, h("b", {}, title), scale), svg, readout);
}

const metrics = [...new Set(steps.flatMap((step) => Object.keys(step.metrics)))];
const metric = (name) => (step) => (Object.hasOwn(step.metrics, name) ? step.metrics[name] : null);
const series = [
  ...metrics.map((name) => [name, metric(name)]),
  ["Weight norm", (step) => step.norm],
  ["Drift", (step) => step.drift],
];
const measured = steps.filter((step) => step.layer_drift), damaged = steps.filter((step) => step.damage);
const figures = ([title, value]) => ({ title, value, isFigure: true, text: (step) => figure(value(step), 4) });
const state = (step) => step.damage ?? (step.non_finite ? `${count(step.non_finite)} not finite` : "");
show(
  cards([
    ["steps", count(steps.length)],
    ["size", size(steps.reduce((sum, step) => sum + step.bytes, 0))],
    diverged && ["first step not finite", count(diverged.step), true],
    damaged.length > 0 && ["steps damaged", count(damaged.length), true],
    data.set_aside.length > 0 && ["steps set aside", count(data.set_aside.length)],
  ]),
  diverged && h("p", { class: "bad" },
    `The dashed line marks step ${count(diverged.step)}, where NaNs or infinities begin, in `,
    diverged.paths.slice(0, 3).map(named).join(", "),
    diverged.paths.length > 3 ? ` and ${count(diverged.paths.length - 3)} more.` : "."),
  h("div", { class: "charts" }, series.map(([title, value]) => chart(title, value))),
  measured.length > 0 && [
    h("h2", {}, "How far each layer moved since the step before"),
    heatMap(
      data.layers.map((_, n) => measured.map((step) => step.layer_drift[n])),
      data.layers.map(named),
      measured.map((step) => step.step),
      { across: "step", what: "Relative L2", marked: measured.findIndex((x) => x.step === diverged?.step) },
    ),
  ],
  h("h2", {}, "Steps"),
  table(steps, [
    { title: "Step", value: (step) => step.step },
    { title: "State", value: state },
    ...series.map(figures),
    { title: "Size", isFigure: true, value: (step) => step.bytes, text: (step) => size(step.bytes) },
  ]),
);
