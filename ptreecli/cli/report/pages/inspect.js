
// A leaf is [path, type, bytes, note], and with statistics also [figures, counts, bins, range].
const total = data.leaves.reduce((sum, leaf) => sum + leaf[2], 0);
const isBad = (leaf) => Boolean(leaf[5] && leaf[5][1] + leaf[5][2]);

function treeOf(leaves) {
  const root = { bytes: 0, leaves: 0, bad: 0 };
  for (const leaf of leaves) {
    let node = root;
    for (const key of leaf[0].length ? leaf[0] : ["(root)"]) {
      node.children ??= new Map();
      if (!node.children.has(key)) node.children.set(key, { key, bytes: 0, leaves: 0, bad: 0 });
      node = node.children.get(key);
      node.bytes += leaf[2];
      node.leaves += 1;
      node.bad += isBad(leaf);
    }
    node.leaf = leaf;
  }
  return root;
}

// Heights go by logs, so that a bin of one outlier shows beside one of millions.
function histogram(bins, [from, to]) {
  const tallest = Math.log(Math.max(...bins) + 1), step = (to - from) / bins.length;
  const bar = (n, i) => {
    const height = n && 4 + (22 * Math.log(n)) / tallest;
    const range = `${figure(from + i * step)} to ${figure(from + (i + 1) * step)}: ${count(n)}`;
    return h("rect", { x: i, y: 26 - height, width: 0.9, height }, h("title", {}, range));
  };
  const box = { viewBox: `0 0 ${bins.length} 26`, preserveAspectRatio: "none" };
  return h("svg", { class: "histogram", role: "img", "aria-label": "histogram", ...box }, bins.map(bar));
}

function statistics([, , , , [min, max, mean, std], [zeros, nan, inf], bins, range]) {
  const spread = `${figure(min)} to ${figure(max)}, mean ${figure(mean)}, std ${figure(std)}`;
  return h("div", { class: "stats name dim" },
    bins.length > 0 && [histogram(bins, range), h("span", {}, spread)],
    zeros > 0 && h("span", {}, `${count(zeros)} zeros`),
    nan + inf > 0 && h("span", { class: "bad" }, `${count(nan)} NaN, ${count(inf)} infinite`));
}

// `room` is how many rows may be open below it.
function row(node, room) {
  const keys = [node.key];
  while (node.children?.size === 1) keys.push(([node] = node.children.values(), node.key));
  const { leaf, children, bytes, bad } = node;
  const parts = [
    h("span", { class: "name" }, named(keys)),
    children && bad > 0 && h("span", { class: "name bad" }, `${count(bad)} not finite`),
    h("span", { class: "name dim" }, leaf ? `${leaf[1]} ${leaf[3]}` : `${count(node.leaves)} leaves`),
    h("span", { class: "name size" }, bytes > 0 && size(bytes)),
    h("div", { class: "bar" }, bytes > 0 && h("div", { style: `width:${(100 * bytes) / total}%` })),
  ];
  if (!children) return h("div", { class: "row leaf" }, parts, leaf[4] && statistics(leaf));
  const inside = h("div", {}), details = h("details", {}, h("summary", { class: "row" }, parts), inside);
  const fill = () => inside.firstChild || rows(inside, node, room);
  details.ontoggle = fill;
  if (children.size <= room) (details.open = true), fill();
  return details;
}

function rows(holder, node, room) {
  const children = sorted([...(node.children?.values() ?? [])], (child) => natural(child.key));
  const branches = children.filter((child) => child.leaves > 1).length;
  paged(holder, children, (child) => row(child, (room - children.length) / branches));
}

const tree = h("div", { id: "tree" }), found = h("p", { class: "readout", role: "status" });
let texts;
function filter(words) {
  if (words.length) texts ??= data.leaves.map((leaf) => `${named(leaf[0])} ${leaf[1]}`.toLowerCase());
  const leaves = data.leaves.filter((_, n) => words.every((word) => texts[n].includes(word)));
  found.textContent = words.length ? `${count(leaves.length)} of ${count(data.leaves.length)} leaves` : "";
  rows(tree, treeOf(leaves), words.length ? 300 : 60);
}
filter([]);

const bad = data.leaves.filter(isBad).length, metadata = Object.entries(data.metadata);
show(
  cards([
    ["format", data.format],
    data.step !== null && ["step", count(data.step)],
    ["leaves", count(data.leaves.length)],
    ["size", size(total)],
    data.leaves.some((leaf) => leaf[4]) && ["arrays not finite", count(bad), bad],
  ]),
  data.model && h("p", {}, data.model),
  search("Search by name or dtype", filter), found, tree,
  metadata.length > 0 && [
    h("h2", {}, "Metadata"),
    table(metadata, ["Key", "Value"].map((title, n) => ({ title, value: (entry) => entry[n] }))),
  ],
);
