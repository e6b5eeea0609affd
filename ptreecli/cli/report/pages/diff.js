
const changes = data.changes.map(([path, kind, first, second, relative, cosine, largest, bad]) => ({
  path, kind, first, second, cosine, largest, bad, relative: bad ? "not finite" : relative,
}));

// The first number in a path is its layer. Later ones, such as an expert's, share a row.
function byLayer() {
  const parts = new Map(), layers = new Set();
  for (const { path, relative } of changes) {
    const name = named(path), number = /(?<=^|[._])\d+(?=\.|$)/.exec(name);
    if (!number || relative == null) continue;
    const part = name.replace(/(?<=^|[._])\d+(?=\.|$)/g, "*");
    if (!parts.has(part)) parts.set(part, new Map());
    const known = parts.get(part).get(+number[0]) ?? 0;
    const isWorse = isNumber(known) && (!isNumber(relative) || relative >= known);
    if (isWorse) parts.get(part).set(+number[0], relative);
    layers.add(+number[0]);
  }
  if (layers.size < 2) return null;
  const names = [...parts.keys()].sort(), numbers = [...layers].sort((a, b) => a - b);
  const stack = names[0].slice(0, names[0].indexOf("*") + 2);
  const isOneStack = names.every((name) => name.startsWith(stack) && name.length > stack.length);
  const grid = names.map((name) => numbers.map((n) => parts.get(name).get(n)));
  const labels = names.map((name) => name.slice(isOneStack ? stack.length : 0));
  return [
    h("h2", {}, "Where the layers changed"),
    heatMap(grid, labels, numbers, { across: "layer", what: "Relative L2" }),
  ];
}

function describe({ kind, first, second, bad }) {
  const sides = kind === "values" ? "" : " " + [first, second].filter(Boolean).join(" → ");
  return kind + sides + (bad ? `, ${count(bad)} not finite` : "");
}

const figures = (title, name, digits) =>
  ({ title, isFigure: true, value: (each) => each[name], text: (each) => figure(each[name], digits) });
const texts = (title, name) => ({ title, value: (each) => each[name] ?? "–" });
const worst = changes.reduce((most, { relative }) => Math.max(most, isNumber(relative) ? relative : 0), 0);
const bad = changes.filter((each) => each.bad).length;
show(
  cards([
    data.equal && ["result", "equal"],
    ["leaves differ", `${count(changes.length)}`],
    ["changes in files and attributes", count(data.files.length)],
    worst > 0 && ["largest relative L2", figure(worst)],
    bad > 0 && ["arrays not finite", count(bad), true],
  ]),
  data.not_compared.length > 0 && h("p", { class: "dim" }, `Not compared: ${data.not_compared.slice(0, 20).join(", ")}`),
  byLayer(),
  data.files.length > 0 && [
    h("h2", {}, "Files and attributes"),
    table(data.files, [
      texts("File", "file"),
      { title: "Where", value: (each) => `${each.kind} ${each.name}` },
      texts("First", "first"),
      texts("Second", "second"),
    ], { label: "Search the files" }),
  ],
  changes.length > 0 && [
    h("h2", {}, "Leaves"),
    table(changes, [
      { title: "Path", value: (each) => named(each.path) },
      { title: "Change", value: describe },
      figures("Relative L2", "relative"),
      figures("Cosine", "cosine", 6),
      figures("Max abs", "largest"),
    ], { sortedBy: 2, label: "Search the leaves" }),
  ],
);
