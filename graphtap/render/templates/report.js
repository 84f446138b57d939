"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const [tree, detail, search] = ["tree", "detail", "search"].map(id => document.getElementById(id));
const byName = list => new Map(list.map(([name, probe, troubles]) => [name, {...probe, troubles}]));
const known = {tensors: byName(data.tensors), weights: byName(data.weights)};
const rows = data.rows, MOST_HITS = 300, MOST_CARDS = 40;
let selected = rows[0], visible = [];

rows.forEach((row, index) => {
  const parent = rows[row.parent];
  Object.assign(row, {index, children: [], depth: parent ? parent.depth + 1 : 0, trouble: 0});
  row.words = [row.path, row.source ?? "", row.about, ...row.tensors, ...row.weights].join(" ").toLowerCase();
  row.open = !parent;
  parent?.children.push(row);
  for (const what in known) {
    for (const [grave] of row[what].flatMap(name => known[what].get(name).troubles)) {
      for (let up = row; up; up = rows[up.parent]) up.trouble = Math.max(up.trouble, 1 + grave);
    }
  }
});

// Text goes in only as text nodes, so no name can become markup.
function element(tag, className, ...content) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...content);
  return made;
}

function unfolded(row, found = []) {
  found.push(row);
  if (row.open) for (const child of row.children) unfolded(child, found);
  return found;
}

// A name that can wrap between its parts.
const breakable = name => name.split(/(?<=\w[/.])(?=\w)/).flatMap((part, i) => i ? [element("wbr"), part] : [part]);

// As `wildcard` in selection.py. A lookahead stands in for its atomic groups.
function wildcard(pattern) {
  const [first, ...rest] = pattern.split("*").map(part => part.replace(/[\\^$.+()[\]{}|]/g, "\\$&").replaceAll("?", "."));
  const middle = rest.slice(0, -1).map((part, i) => `(?=(.*?${part}))(?:\\${i + 1})`).join("");
  const whole = new RegExp(`^${first}${middle}${rest.length ? `.*${rest.at(-1)}` : ""}$`, "s");
  return name => whole.test(name);
}

// A word may be anywhere in a row, in either case. A pattern matches whole names, as in --select.
function searchTest(word) {
  if (!/^op:|[*?]/.test(word)) return row => row.words.includes(word.toLowerCase());
  const test = wildcard(word.replace(/^op:/, ""));
  if (word.startsWith("op:")) return row => row.op && test(row.op);
  return row => [row.path, ...(row.op ? [row.source, ...row.tensors] : []), ...row.weights].some(test);
}

function drawTree() {
  const tests = search.value.split(/\s+/).filter(Boolean).map(searchTest);
  const hits = tests.length ? rows.filter(row => tests.every(test => test(row))) : null;
  visible = hits ? hits.slice(0, MOST_HITS) : unfolded(rows[0]);
  const list = document.createDocumentFragment();
  for (const row of visible) {
    const name = element("span", "name", hits || !row.name ? row.path : row.name);
    const about = element("span", "faint", row.node && row.name.startsWith(row.about) ? "" : row.about);
    const line = element("div", row.node ? "row node" : "row", element("span", "toggle"), name, about);
    Object.assign(line.dataset, {index: row.index, trouble: row.trouble});
    Object.assign(line, {role: "treeitem", title: row.path, ariaSelected: row === selected});
    line.style.paddingLeft = `${hits ? 0 : 14 * row.depth}px`;
    if (!hits && row.children.length) line.ariaExpanded = row.open;
    list.append(line);
  }
  if (hits && !hits.length) list.append(element("p", "faint", "Nothing matches."));
  if (hits?.length) {
    const count = hits.length > MOST_HITS ? `and ${hits.length - MOST_HITS} more` : `${hits.length} found`;
    list.append(element("p", "faint", count, copyButton(() => hits.map(row => row.path).join("\n"))));
  }
  // Rows out of sight are then not laid out, and so are blank in print.
  tree.classList.toggle("long", visible.length > MOST_HITS);
  tree.replaceChildren(list);
}

const short = x => String(Number(x.toPrecision(3)) && (Math.abs(x) < 1e-3 || Math.abs(x) >= 1e6)
  ? x.toExponential(1) : Number(x.toPrecision(3)));

function histogram(title, spread, series) {
  const plot = element("figure", "histogram", element("div", "", title));
  if (spread.counts.length) {
    const [low, high] = spread.span, step = high / spread.counts.length - low / spread.counts.length;
    const top = Math.log1p(Math.max(...spread.counts));
    const bars = spread.counts.map((count, i) => {
      const bar = element("div");
      bar.style.height = `${100 * Math.log1p(count) / top}%`;
      bar.title = `${short(low + i * step)} to ${short(low + (i + 1) * step)}: ${count.toLocaleString("en")}`;
      return bar;
    });
    const axis = element("div", "axis", element("span", "", short(low)), element("span", "", short(high)));
    const zero = -low / (high - low);
    if (zero > 0.18 && zero < 0.82) axis.appendChild(element("span", "zero", "0")).style.left = `${100 * zero}%`;
    plot.firstChild.append(element("span", "caption", " (counts on a log scale)"));
    plot.append(element("div", `bars ${series}`, ...bars), axis);
  }
  plot.append(element("figcaption", "facts", ...spread.facts.map(fact => element("span", "", fact))));
  return plot;
}

function card(name, probe, title) {
  const plots = [[title, probe.values, "series0"], ["Gradient", probe.grads, "series1"]];
  return element(
    "div", "card",
    element("code", "", ...breakable(name)), " ", element("span", "faint", probe.about),
    ...probe.troubles.map(([grave, text]) => element("div", grave ? "bad" : "warning", text)),
    ...(probe.tiles ? thumbnails(name, probe.tiles) : []),
    element("div", "plots", ...plots.filter(plot => plot[1]).map(plot => histogram(...plot))),
  );
}

const linkTo = row => `#${new URLSearchParams({[row.node ? "node" : "layer"]: row.path})}`.replaceAll("%2F", "/");

function linkedRow() {
  const asked = new URLSearchParams(location.hash.slice(1));
  return rows.find(row => asked.get(row.node ? "node" : "layer") === row.path);
}

// `record` is the method of `history` that notes the step, if any.
function select(row, record = "pushState") {
  // A notebook's frame has no address of its own.
  if (record && location.protocol !== "about:" && linkedRow() !== row) history[record](null, "", linkTo(row));
  selected = row;
  for (const line of tree.querySelectorAll('[aria-selected="true"]')) line.ariaSelected = false;
  const line = tree.querySelector(`[data-index="${row.index}"]`);
  if (line) {
    line.ariaSelected = true;
    const [own, frame] = [line, tree].map(item => item.getBoundingClientRect());
    if (own.top < frame.top || own.bottom > frame.bottom) tree.scrollTop += own.top - frame.top - frame.height / 2;
  }
  const cards = [
    ...row.tensors.map(name => [name, known.tensors.get(name), "Values"]),
    ...row.weights.map(name => [name, known.weights.get(name), "Weights"]),
  ];
  detail.replaceChildren(
    element("h3", "", ...breakable(row.path)), copyButton(() => row.path),
    ...(location.protocol === "about:" ? [] : [copyButton(() => location.href.split("#")[0] + linkTo(row), "Copy link")]),
    element("p", "", row.about),
    element("p", "faint", row.facts.map(fact => fact.join(" ")).join(" · ")),
    ...cards.slice(0, MOST_CARDS).map(item => card(...item)),
  );
  if (cards.length > MOST_CARDS) detail.append(element("p", "card faint", `and ${cards.length - MOST_CARDS} more`));
  detail.scrollTop = 0;
}

function unfoldTo(row) {
  for (let up = rows[row.parent]; up; up = rows[up.parent]) up.open = true;
}

function reveal(row, record) {
  if (!row) return;
  search.value = "";
  unfoldTo(row);
  drawTree();
  select(row, record);
  document.getElementById("layers").scrollIntoView();
}

function fold(row, open) {
  row.open = open;
  drawTree();
}

function foldAll(open) {
  search.value = "";
  // A layer's own nodes stay folded away, since they would outnumber the layers.
  for (const row of rows) row.open = !row.index || (open && row.children.some(child => !child.node));
  drawTree();
}

tree.addEventListener("click", ({target}) => {
  const row = rows[target.closest(".row")?.dataset.index];
  if (!row) return;
  if (target.matches(".toggle") && row.children.length && !search.value) return fold(row, !row.open);
  if (row.children.length && !search.value && (!row.open || row === selected)) fold(row, !row.open);
  select(row);
});
tree.addEventListener("keydown", event => {
  const step = {ArrowUp: -1, ArrowDown: 1}[event.key], open = {ArrowLeft: false, ArrowRight: true}[event.key];
  if (step) select(visible[visible.indexOf(selected) + step] ?? selected, "replaceState");
  else if (open !== undefined) fold(selected, open);
  else return;
  event.preventDefault();
});
search.addEventListener("input", () => {
  unfoldTo(selected);
  drawTree();
  tree.scrollTop = 0;
});
search.addEventListener("keydown", ({key}) => key === "Enter" && visible.length && select(visible[0]));
document.getElementById("unfold").addEventListener("click", () => foldAll(true));
document.getElementById("fold").addEventListener("click", () => foldAll(false));
document.addEventListener("click", event => {
  const [block, column, link] = ["#picture [data-layer]", ".chart rect", "#warnings a"].map(s => event.target.closest(s));
  if (block) reveal(rows.find(row => !row.node && row.path === block.dataset.layer));
  if (column) reveal(rows[data.steps[column.dataset.index]]);
  if (link && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    reveal(rows[link.dataset.row]);
  }
});
for (const link of document.querySelectorAll("#warnings a")) link.href = linkTo(rows[link.dataset.row]);
addEventListener("popstate", () => {
  viewer.close();
  linkedRow() ? reveal(linkedRow(), null) : select(rows[0], null);
});

// Start with as many whole levels as fill the pane.
function start() {
  for (let depth = 1; depth < 12; depth++) {
    const level = rows.filter(row => row.depth === depth && row.children.some(child => !child.node));
    if (unfolded(rows[0]).length + level.flatMap(row => row.children).length > 40) break;
    for (const row of level) row.open = true;
  }
  drawTree();
  linkedRow() ? reveal(linkedRow(), null) : select(rows[0], null);
}
