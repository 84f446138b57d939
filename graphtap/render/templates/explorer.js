// The tree, the graph and the details of the selected row, which share their state and the page's
// address. A page calls `explore` with what it shows of a row.
const data = JSON.parse(document.getElementById("data").textContent);
const [tree, detail, search, colourChoice] = ["tree", "detail", "search", "colour"].map(id => document.getElementById(id));
const {rows, measures} = data, MOST_LINES = 300, LINE_HEIGHT = 23, MOST_NEIGHBOURS = 12, MOST_AT_START = 26;
// A notebook's frame has no address of its own.
const hasAddress = location.protocol !== "about:";
let selected = rows[0], visible = [], hits = null, drawnAt = 0, cardsOf, firstColour;

rows.forEach((row, index) => {
  const parent = rows[row.parent];
  for (const text of ["about", "note", "shape"]) row[text] ??= "";
  for (const list of ["tensors", "weights", "facts", "sources"]) row[list] ??= [];
  Object.assign(row, {index, children: [], readers: [], depth: parent ? parent.depth + 1 : 0, open: !parent, trouble: 0});
  row.isEnd = row.family === "input" || row.family === "output";
  row.sources = row.sources.map(at => rows[at]);
  row.words = [row.path, row.source ?? "", row.about, ...row.tensors, ...row.weights].join(" ").toLowerCase();
  parent?.children.push(row);
  for (let up = row; up; up = rows[up.parent]) up.last = index;
});
for (const row of rows) {
  if (row.isEnd) row.order = row.family === "input" ? -1 : Number.MAX_SAFE_INTEGER;
  for (const source of row.sources) source.readers.push(row);
}
const graph = new LayerGraph(rows, {select: row => select(row), toggle: row => fold(row, !row.open)});

// 1 marks a warning in the tree, and 2 a fault.
function markTrouble(row, level) {
  for (let up = row; up; up = rows[up.parent]) up.trouble = Math.max(up.trouble, level);
}

function unfolded(row, found = []) {
  found.push(row);
  if (row.open) for (const child of row.children) if (!child.isEnd) unfolded(child, found);
  return found;
}

// As `wildcard` in selection.py. A lookahead stands in for its atomic groups.
function wildcard(pattern) {
  const [first, ...rest] = pattern.split("*").map(part => part.replace(/[\\^$.+()[\]{}|]/g, "\\$&").replaceAll("?", "."));
  const middle = rest.slice(0, -1).map((part, i) => `(?=(.*?${part}))(?:\\${i + 1})`).join("");
  const whole = new RegExp(`^${first}${middle}${rest.length ? `.*${rest.at(-1)}` : ""}$`, "s");
  return name => whole.test(name);
}

// The rows of `hidden_states`, `attentions.-1` and the like, as `selected` in selectors.py.
function selectorRows(word) {
  const [, group, number = "*"] = word.match(/^(\w+)(?:\.([-\d*?]+)|\*)?$/) ?? [];
  if (!Object.hasOwn(data.selectors, group)) return null;
  const all = data.selectors[group], test = wildcard(/^-\d+$/.test(number) ? `${all.length + Number(number)}` : number);
  return all.filter((_, at) => test(`${at}`));
}

// A word may be anywhere in a row, in either case. A pattern matches whole names, as in --select.
function searchTest(word) {
  const named = selectorRows(word), test = wildcard(word.replace(/^op:/, ""));
  if (named) return row => named.includes(row.index);
  const whole = wildcard(word), aliased = new Set(data.aliases.filter(([name]) => whole(name)).map(([, at]) => rows[at]));
  if (word.startsWith("op:")) return row => aliased.has(row) || (row.op && test(row.op));
  if (!/[*?]/.test(word)) return row => aliased.has(row) || (!row.isEnd || row.path === word) && row.words.includes(word.toLowerCase());
  const names = row => row.kind === "group" ? [] : [row.path, ...(row.op ? [row.source, ...row.tensors] : []), ...row.weights];
  return row => aliased.has(row) || names(row).some(test);
}

function drawTree() {
  const tests = search.value.split(/\s+/).filter(Boolean).map(searchTest);
  hits = tests.length ? rows.filter(row => tests.every(test => test(row))) : null;
  visible = hits ? hits.slice(0, MOST_LINES) : unfolded(rows[0]);
  graph.hits = hits ?? [];
  tree.classList.toggle("hits", Boolean(hits));
  drawLines();
}

// Of a long tree, only the lines around those in sight exist.
function drawLines() {
  const first = clamp(Math.floor(tree.scrollTop / LINE_HEIGHT - MOST_LINES / 3), 0, Math.max(visible.length - MOST_LINES, 0));
  const list = element("div", "", ...visible.slice(first, first + MOST_LINES).map(row => {
    const name = hits || !row.name ? element("span", "name", ...breakable(row.path)) : element("span", "name", row.name);
    const about = element("span", "faint", !row.about ? row.note : row.name.startsWith(row.about) ? "" : row.about);
    const line = element("div", `row ${row.kind}`, element("span", "toggle"), name, " ", about);
    Object.assign(line.dataset, {index: row.index, trouble: row.trouble});
    Object.assign(line, {role: "treeitem", title: row.path, ariaSelected: row === selected});
    if (!hits) line.style.paddingLeft = `${11 * row.depth}px`;
    if (!hits && row.children.length) line.ariaExpanded = row.open;
    return line;
  }));
  if (!hits) Object.assign(list.style, {height: `${visible.length * LINE_HEIGHT}px`, paddingTop: `${first * LINE_HEIGHT}px`});
  else if (!hits.length) list.append(element("p", "faint", "Nothing matches."));
  else {
    const count = hits.length > MOST_LINES ? `and ${hits.length - MOST_LINES} more` : `${hits.length} found`;
    list.append(element("p", "faint", count, copyButton(() => hits.map(row => row.path).join("\n"))));
  }
  tree.replaceChildren(list);
  drawnAt = tree.scrollTop;
}

function addressOf(row) {
  const colour = colourChoice.value === firstColour ? {} : {colour: colourChoice.value};
  return `#${new URLSearchParams({[row.kind]: row.path, ...colour})}`.replaceAll("%2F", "/");
}

function rowLink(row) {
  const link = Object.assign(element("a", "", ...breakable(row.path)), {href: addressOf(row), title: row.about});
  link.dataset.row = row.index;
  return link;
}

// What feeds a row, or reads it. For a layer, these are the outermost layers that do not hold it.
function neighbours(row, side) {
  const found = new Set();
  for (let other of rows.slice(row.index, row.last + 1).flatMap(inner => inner[side])) {
    if (isWithin(other, row)) continue;
    for (let up = other; row.children.length && !isWithin(row, up); up = rows[up.parent]) {
      if (up.kind === "layer") other = up;
    }
    found.add(other);
  }
  const links = [...found].slice(0, MOST_NEIGHBOURS).map(rowLink);
  return found.size > links.length ? [...links, `and ${found.size - links.length} more`] : links;
}

function describe(row) {
  const figures = measures.filter(measure => measure.values && measure.isListed).map(measure =>
    [measure.title, valueText(measure, measured(measure, rows)[row.index])]);
  const entry = (term, ...content) => [element("dt", "", term), element("dd", "", ...content)];
  const ends = [["sources", "Fed by"], ["readers", "Read by"]].flatMap(([side, term]) => {
    const links = neighbours(row, side), made = entry(term, ...links);
    made[1].id = side;
    return links.length ? made : [];
  });
  detail.replaceChildren(
    element("h3", "", ...breakable(row.path)), ...row.kind === "group" ? [] : [copyButton(() => row.path)],
    ...hasAddress ? [copyButton(() => location.href.split("#")[0] + addressOf(row), "Copy link")] : [],
    element("p", "", row.about),
    element("p", "faint", row.facts.map(fact => fact.join(" ")).join(" · ")),
    element("dl", "", ...ends, ...figures.filter(([, text]) => text).flatMap(figure => entry(...figure))),
    ...cardsOf(row),
  );
  detail.scrollTop = 0;
}

// Keeps the selection and the colour in the address, and what is unfolded and in view beside it.
function record(method = "replaceState", address = location.hash) {
  const {x, y, k} = graph.view, open = rows.filter(row => row.open).map(row => row.index);
  try {
    if (hasAddress) history[method]({rows: rows.length, open, view: [x - graph.size[0] / 2, y, k]}, "", address || null);
  } catch {
    // Safari refuses more than some ten steps a second, as from a key that is held down.
  }
}

function showSelection(row) {
  graph.selected = selected = row;
  for (const line of tree.querySelectorAll('[aria-selected="true"]')) line.ariaSelected = false;
  const lineOf = () => tree.querySelector(`[data-index="${row.index}"]`);
  if (!lineOf() && visible.includes(row)) {
    tree.scrollTop = visible.indexOf(row) * LINE_HEIGHT - tree.clientHeight / 2;
    drawLines();
  }
  const line = lineOf();
  if (line) {
    line.ariaSelected = true;
    const [own, frame] = [line, tree].map(item => item.getBoundingClientRect());
    if (own.top < frame.top || own.bottom > frame.bottom) tree.scrollTop += own.top - frame.top - frame.height / 2;
  }
  describe(row);
  graph.draw();
}

// Unfolds the layers around a row, and says whether any was folded.
function unfoldTo(row) {
  let changed = false;
  for (let up = rows[row.parent]; up; up = rows[up.parent]) [changed, up.open] = [changed || !up.open, true];
  return changed;
}

// `method` is the one of `history` that notes the step.
function select(row, method = "pushState") {
  record();
  if (unfoldTo(row)) {
    drawTree();
    graph.update(row);
  }
  graph.bringIntoView(row);
  showSelection(row);
  record(location.hash === addressOf(row) ? "replaceState" : method, addressOf(row));
}

function reveal(row) {
  if (!row) return;
  search.value = "";
  drawTree();
  select(row);
  document.getElementById("explorer").scrollIntoView({block: "nearest"});
}

function fold(row, open) {
  row.open = open;
  drawTree();
  graph.update(row);
  record();
}

function foldAll(open) {
  search.value = "";
  // A layer's own nodes outnumber the layers, so they wait for a second click.
  const holdsLayers = row => row.children.some(child => child.kind !== "node" && !child.isEnd);
  const takesNodes = rows.every(row => row.open || !holdsLayers(row));
  for (const row of rows) row.open = !row.index || (open && !row.isEnd && (takesNodes || holdsLayers(row)));
  drawTree();
  graph.update(selected);
  graph.bringIntoView(selected);
  record();
}

// Shows what the address names, as it was when the page was left.
function restore(firstInView) {
  const asked = new URLSearchParams(location.hash.slice(1)), state = history.state?.rows === rows.length && history.state;
  const row = rows.find(row => asked.get(row.kind) === row.path);
  colourChoice.value = asked.get("colour") ?? firstColour;
  if (!colourChoice.selectedOptions[0] || colourChoice.selectedOptions[0].disabled) colourChoice.value = firstColour;
  graph.measure = measures.find(measure => measure.name === colourChoice.value);
  const target = row ?? firstInView ?? rows[0], open = new Set(state?.open);
  if (state) for (const each of rows) each.open = open.has(each.index);
  else unfoldTo(target);
  search.value = "";
  drawTree();
  graph.update(rows[0]);
  if (state) graph.whenReady(() => graph.moveTo(state.view[0] + graph.size[0] / 2, ...state.view.slice(1)));
  else for (const each of [rows[0], target]) graph.bringIntoView(each);
  showSelection(row ?? rows[0]);
  if (row) document.getElementById("explorer").scrollIntoView({block: "nearest"});
}

tree.addEventListener("click", ({target}) => {
  const row = rows[target.closest(".row")?.dataset.index];
  if (!row) return;
  if (target.matches(".toggle") && row.children.length && !search.value) return fold(row, !row.open);
  if (row.children.length && !search.value && (!row.open || row === selected)) fold(row, !row.open);
  select(row);
});
tree.addEventListener("scroll", () => {
  if (visible.length > MOST_LINES && Math.abs(tree.scrollTop - drawnAt) > MOST_LINES / 6 * LINE_HEIGHT) drawLines();
});
tree.addEventListener("keydown", event => {
  const step = {ArrowUp: -1, ArrowDown: 1}[event.key], open = {ArrowLeft: false, ArrowRight: true}[event.key];
  if (step) select(visible[visible.indexOf(selected) + step] ?? selected, "replaceState");
  else if (open !== undefined) fold(selected, open);
  else return;
  event.preventDefault();
});
graph.pane.addEventListener("keydown", event => {
  const side = {ArrowUp: "sources", ArrowDown: "readers"}[event.key], next = side && detail.querySelector(`#${side} a`);
  if (side) select(next ? rows[next.dataset.row] : selected.children[0] ?? selected, "replaceState");
  else if (event.key === "Enter") fold(selected, !selected.open);
  else return;
  event.preventDefault();
});
search.addEventListener("input", () => {
  tree.scrollTop = 0;
  drawTree();
  graph.draw();
});
search.addEventListener("keydown", ({key}) => {
  if (key === "Enter" && search.value && visible.length) select(visible[(visible.indexOf(selected) + 1) % visible.length]);
});
colourChoice.addEventListener("change", () => {
  graph.measure = measures.find(measure => measure.name === colourChoice.value);
  graph.recolour();
  describe(selected);
  record("replaceState", addressOf(selected));
});
document.getElementById("unfold").addEventListener("click", () => foldAll(true));
document.getElementById("fold").addEventListener("click", () => foldAll(false));
document.addEventListener("click", event => {
  const [link, column] = ["a[data-row]", ".chart [data-index]"].map(selector => event.target.closest(selector));
  if (column) reveal(rows[data.steps[column.dataset.index]]);
  if (link && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    reveal(rows[link.dataset.row]);
  }
});
graph.zoom.on("end", ({sourceEvent}) => sourceEvent && record());
addEventListener("popstate", () => restore());

// `cards(row)` gives the elements that the page shows of a row.
function explore(cards) {
  [cardsOf, firstColour] = [cards, data.firstColour];
  // Start with as many whole levels as fill the pane.
  for (let depth = 1; depth < 12; depth++) {
    const level = rows.filter(row => row.depth === depth && !row.isEnd && row.children.some(child => child.kind !== "node"));
    if (unfolded(rows[0]).length + level.flatMap(row => row.children).length > MOST_AT_START) break;
    for (const row of level) row.open = true;
  }
  restore(rows[data.firstInView]);
  for (const link of document.querySelectorAll("a[data-row]")) link.href = addressOf(rows[link.dataset.row]);
}
