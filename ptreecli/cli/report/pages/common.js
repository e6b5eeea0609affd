// What all pages share. Text reaches the page only as text nodes, never as HTML.
const packed = atob(document.getElementById("data").textContent);
const bytes = new Uint8Array(packed.length);
for (let i = 0; i < packed.length; i++) bytes[i] = packed.charCodeAt(i);
const unpacked = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
const data = await new Response(unpacked).json();
document.querySelector("h1").textContent = data.title;
document.title += " " + data.title;

const PAGE = 100;
const SVG = new Set(["svg", "path", "rect", "line", "text", "circle", "title"]);

function h(tag, attributes, ...children) {
  const node = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

function show(...parts) {
  const main = document.querySelector("main");
  main.replaceChildren(...parts.flat().filter(Boolean));
  main.removeAttribute("aria-busy");
}

const count = (n) => n.toLocaleString("en");
const isNumber = (x) => typeof x === "number"; // JSON spells the others "nan" and "inf".
const named = (keys) => keys.join(".") || "(root)";

const natural = (x) => String(x ?? "").replace(/\d+/g, (digits) => digits.padStart(9, "0"));

function sorted(items, key, sign = 1) {
  const keyed = items.map((item) => [key(item), item]);
  return keyed.sort(([a], [b]) => sign * ((a > b) - (a < b))).map(([, item]) => item);
}

function figure(x, digits = 3) {
  if (!isNumber(x)) return x ?? "";
  const isPlain = x === 0 || (Math.abs(x) >= 1e-3 && Math.abs(x) < 1e5);
  return isPlain ? String(+x.toPrecision(digits)) : x.toExponential(digits - 1);
}

function size(n) {
  const power = Math.min(Math.floor(Math.log2(n || 1) / 10), 4);
  return `${+(n / 1024 ** power).toPrecision(3)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function cards(entries) {
  const card = ([label, value, isBad]) =>
    h("div", {}, h("b", { class: isBad ? "bad" : "" }, value), h("span", { class: "dim" }, label));
  return h("div", { class: "cards" }, entries.filter(Boolean).map(card));
}

function search(label, onChange) {
  const input = h("input", { type: "search", placeholder: label, "aria-label": label });
  input.oninput = () => onChange(input.value.toLowerCase().split(/\s+/).filter(Boolean));
  return input;
}

// A page of `items` in `holder`, and a button that brings the next.
function paged(holder, items, render, buttonHolder = holder) {
  let shown = 0;
  const more = h("button", { class: "more" });
  more.onclick = () => {
    holder.append(...items.slice(shown, (shown += PAGE)).map(render));
    more.textContent = `Show more (${count(items.length - shown)} left)`;
    shown < items.length ? buttonHolder.append(more) : more.remove();
  };
  holder.replaceChildren();
  buttonHolder.replaceChildren();
  more.onclick();
}

// A column has a `title`, a `value` to sort by, and perhaps a `text` to show in its place.
function table(rows, columns, { sortedBy, label } = {}) {
  const body = h("tbody", {}), foot = h("p", {});
  const kind = (column) => ({ class: column.isFigure ? "figure" : "" });
  const cell = (column, row) => h("td", kind(column), (column.text ?? column.value)(row));
  let order = rows, words = [];
  const draw = () => {
    const has = (row) => {
      const text = columns.slice(0, 2).map((column) => column.value(row)).join(" ").toLowerCase();
      return words.every((word) => text.includes(word));
    };
    const render = (row) => h("tr", {}, columns.map((column) => cell(column, row)));
    paged(body, words.length ? order.filter(has) : order, render, foot);
  };
  const heads = columns.map((column) => h("th", kind(column), h("button", {}, column.title)));
  const sort = (n) => {
    const { value, isFigure } = columns[n], was = heads[n].ariaSort;
    const sign = (was ? was === "ascending" : isFigure) ? -1 : 1;
    heads.forEach((head) => head.removeAttribute("aria-sort"));
    heads[n].ariaSort = sign > 0 ? "ascending" : "descending";
    const key = (x) => isFigure
      ? (x == null ? -Infinity : isNumber(x) ? x : Infinity)
      : natural(x);
    order = sorted(rows, (row) => key(value(row)), sign);
    draw();
  };
  heads.forEach((head, n) => (head.firstChild.onclick = () => sort(n)));
  sortedBy === undefined ? draw() : sort(sortedBy);
  const filter = label && rows.length > 10 && search(label, (typed) => ((words = typed), draw()));
  const whole = h("table", {}, h("thead", {}, h("tr", {}, heads)), body);
  return h("div", {}, filter, h("div", { class: "scroll" }, whole), foot);
}

// Lets the pointer and the arrow keys choose a cell of a grid.
function pointable(node, columns, rows, choose, columnAt = (x) => Math.floor(x * columns)) {
  let at = [0, 0];
  const within = (n, most) => Math.max(0, Math.min(n, most - 1));
  const go = (column, row) => choose(...(at = [within(column, columns), within(row, rows)]));
  node.tabIndex = 0;
  node.onfocus = () => go(...at);
  node.onpointermove = node.onpointerdown = ({ clientX, clientY }) => {
    const { left, top, width, height } = node.getBoundingClientRect();
    go(columnAt((clientX - left) / width), Math.floor(((clientY - top) / height) * rows));
  };
  node.onkeydown = (event) => {
    const move = {
      ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1],
      Home: [-columns, 0], End: [columns, 0],
    }[event.key];
    if (move) event.preventDefault(), go(at[0] + move[0], at[1] + move[1]);
  };
}

// Viridis, by van der Walt and Smith: its lightness rises evenly, so it needs no sense of hue.
const COLOURS = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];
const NOT_FINITE = [255, 70, 40];

// `grid[row][column]` is a size, a string if that is not finite, or nothing. The scale is by logs.
function heatMap(grid, rows, columns, { across, what, marked }) {
  let low = Infinity, high = 0, hasBad = false;
  for (const x of grid.flat()) {
    if (isNumber(x) && x > 0) [low, high] = [Math.min(low, x), Math.max(high, x)];
    hasBad ||= typeof x === "string";
  }
  const colour = (x) => {
    if (!isNumber(x)) return NOT_FINITE;
    const place = high > low ? (4 * Math.log(x / low)) / Math.log(high / low) : 2;
    const n = Math.min(Math.floor(place), 3);
    return COLOURS[n].map((part, i) => part + (COLOURS[n + 1][i] - part) * (place - n));
  };
  const canvas = h("canvas", { width: columns.length, height: rows.length });
  const image = new ImageData(columns.length, rows.length);
  grid.forEach((values, row) => values.forEach((x, column) => {
    if (x) image.data.set([...colour(x), 255], 4 * (row * columns.length + column));
  }));
  canvas.getContext("2d").putImageData(image, 0, 0);

  const share = (n, all) => `${(100 * n) / all.length}%`;
  const cursor = h("div", { class: "cursor", hidden: "" });
  const mark = marked >= 0 && h("div", { class: "mark", style: `left:${share(marked, columns)}` });
  const cells = h("div", { class: "cells", role: "img", "aria-label": what }, canvas, mark, cursor);
  const readout = h("p", { class: "readout", role: "status" }, "Point at a cell, or use the arrow keys.");
  pointable(cells, columns.length, rows.length, (column, row) => {
    cursor.hidden = false;
    Object.assign(cursor.style, {
      left: share(column, columns), width: share(1, columns),
      top: share(row, rows), height: share(1, rows),
    });
    const value = figure(grid[row][column]) || "no change";
    readout.textContent = `${rows[row]}, ${across} ${columns[column]}: ${value}`;
  });
  const every = (all, most) => all.map((_, n) => n).filter((n) => n % Math.ceil(all.length / most) === 0);
  const tick = (n) => h("span", { style: `left:${share(n + 0.5, columns)}` }, columns[n]);
  const label = (n) => h("div", { title: rows[n] }, rows[n]);
  const swatch = (kind, fill) => h("i", { class: kind, style: `background:${fill}` });
  const scale = `linear-gradient(90deg,${COLOURS.map((each) => `rgb(${each})`)})`;
  return h("div", {},
    h("div", { class: "heat" },
      h("div", { class: "labels" }, every(rows, 32).map(label)), cells,
      h("div", { class: "ticks" }, every(columns, innerWidth > 700 ? 10 : 3).map(tick))),
    h("p", { class: "legend name dim" }, h("span", {}, `${what}, by ${across}:`),
      high > 0 && h("span", { class: "legend" }, figure(low), swatch("", scale), figure(high)),
      hasBad && [swatch("spot", `rgb(${NOT_FINITE})`), "not finite"]),
    readout);
}
