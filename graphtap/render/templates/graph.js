// Draws the part of the layer graph that is in view. d3-zoom pans and zooms it.
const TITLE_FONT = "600 12.5px system-ui, sans-serif", DETAIL_FONT = "11px system-ui, sans-serif";
// In milliseconds.
const FIRST_SLICE = 250, SLICE = 50;
const VALUE_ROOM = 72, TOGGLE_ROOM = 22;
// Below these scales, text and then the insides of small frames are left out.
const READABLE = 0.85, TEXT_SCALE = 0.3, INSIDE_SCALE = 0.08;

function svg(tag, attributes, ...content) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const name in attributes) if (attributes[name] !== undefined) made.setAttribute(name, attributes[name]);
  made.append(...content);
  return made;
}

const ruler = element("canvas").getContext("2d");
function textWidth(text, font) {
  if (ruler.wanted !== font) ruler.font = ruler.wanted = font;
  return ruler.measureText(text).width;
}

// A name's end is where it differs from its neighbours'.
const tail = (text, most) => text.length > most ? `…${text.slice(1 - most)}` : text;

class LayerGraph {
  // `selected` is a row, and `hits` are the rows that a search has found.
  selected = null; hits = []; measure = null; waiting = [];

  constructor(rows, {select, toggle}) {
    this.rows = rows;
    [this.pane, this.scene, this.legend] = ["graph", "scene", "legend"].map(id => document.getElementById(id));
    this.view = libraries.zoomIdentity;
    // The wheel scrolls the page until the graph has been clicked.
    const takes = event => event.type === "wheel" ? event.ctrlKey || document.activeElement === this.pane : !event.button;
    this.zoom = libraries.zoom().extent(() => [[0, 0], this.size]).filter(takes).clickDistance(4).on("zoom", ({transform}) => {
      this.scene.setAttribute("transform", this.view = transform);
      this.drawIfNeeded();
    });
    this.surface = libraries.select(this.pane).call(this.zoom).on("dblclick.zoom", null);
    this.pane.addEventListener("pointerdown", () => this.pane.focus({preventScroll: true}));
    this.pane.addEventListener("click", ({target, detail: clicks}) => {
      const row = rows[target.closest("[data-row]")?.dataset.row], isToggle = target.closest(".fold");
      if (row?.children.length && (isToggle ? clicks < 2 : clicks === 2)) toggle(row);
      else if (row && !isToggle) select(row);
    });
    const zoomBy = factor => this.zoom.scaleBy(this.surface, factor);
    const widen = () => document.getElementById("explorer").classList.toggle("wide");
    const actions = {"+": () => zoomBy(1.4), "-": () => zoomBy(1 / 1.4), "0": () => this.whenReady(() => this.fit()), w: widen};
    for (const button of document.querySelectorAll("[data-zoom]")) button.addEventListener("click", actions[button.dataset.zoom]);
    this.pane.addEventListener("keydown", event => event.ctrlKey || event.metaKey || actions[event.key]?.());
    darkMode.addEventListener("change", () => this.recolour());
    new ResizeObserver(() => this.resize()).observe(this.pane);
    this.resize();
  }

  // A pane that is hidden, as in a notebook's folded cell, has no size until it shows.
  resize() {
    const [before] = this.size ?? [];
    this.size = [this.pane.clientWidth || 600, this.pane.clientHeight || 600];
    if (!this.paint || this.work) return;
    this.setExtent();
    this.moveTo(this.view.x + (this.size[0] - before) / 2, this.view.y, this.view.k);
  }

  labels(row) {
    return row.labels ??= [row.label.length > 46 ? `${row.label.slice(0, 45)}…` : row.label, [tail(row.note, 36), row.shape].filter(Boolean).join(" · ")];
  }

  boxWidth = row => {
    if (row.boxWidth) return row.boxWidth;
    const [title, below] = this.labels(row).map((text, line) => textWidth(text, line ? DETAIL_FONT : TITLE_FONT));
    // The value stands beside the shorter line.
    row.hasValueBelow = below > 0 && below < title;
    const text = Math.max(title, below, (row.hasValueBelow ? below : title) + VALUE_ROOM);
    return row.boxWidth = Math.max(Math.ceil((text + 20 + TOGGLE_ROOM * Boolean(row.children.length)) / 20) * 20, 140);
  };

  // A row's top left corner in the whole graph.
  corner(row) {
    let [x, y] = [0, 0];
    for (; row.frame; row = row.frame) [x, y] = [x + row.x, y + row.y];
    return [x, y];
  }

  // The box that stands for a row.
  boxOf(row) {
    const {shownAs} = row;
    return shownAs.split ? shownAs.children[0] : shownAs;
  }

  // Lays the graph out again. The top of `anchor` stays where it is on the screen. A long layout
  // goes in slices, between which the page answers, and the old drawing stays.
  update(anchor) {
    const top = () => ((box, [x, y] = this.corner(box)) => [x + box.width / 2, y])(this.boxOf(anchor));
    const before = !this.work && this.paint && this.view.apply(top());
    const work = this.work = layOut(this.rows, this.boxWidth), progress = document.getElementById("progress");
    const slice = milliseconds => {
      if (this.work !== work) return;
      const end = performance.now() + milliseconds;
      for (let step; !(step = work.next()).done;) {
        if (performance.now() < end) continue;
        Object.assign(progress, {hidden: false, value: step.value});
        return setTimeout(slice, 0, SLICE);
      }
      [this.work, progress.hidden] = [null, true];
      this.setExtent();
      this.setColours();
      if (before) this.moveTo(...before.map((at, axis) => at - top()[axis] * this.view.k), this.view.k);
      else this.bringIntoView(anchor);
      for (const action of this.waiting.splice(0)) action();
      this.draw();
    };
    slice(FIRST_SLICE);
  }

  // Does something that needs the layout, now or when that is done.
  whenReady(action) {
    if (this.work) this.waiting.push(action);
    else action();
  }

  setExtent() {
    const [{width, height}] = this.rows;
    this.fitting = Math.min((this.size[0] - 16) / width, (this.size[1] - 16) / height, 1);
    this.zoom.scaleExtent([Math.min(this.fitting, 0.25), 3]);
  }

  moveTo(x, y, k) {
    this.drawn = null;
    this.zoom.transform(this.surface, libraries.zoomIdentity.translate(x, y).scale(k));
  }

  fit() {
    const [{width, height}] = this.rows, k = this.fitting;
    this.moveTo((this.size[0] - width * k) / 2, (this.size[1] - height * k) / 2, k);
  }

  // The whole graph if it can be read so, and else its top.
  home() {
    const [root] = this.rows, k = clamp((this.size[0] - 16) / root.width, 0.7, 0.9);
    if (this.fitting >= 0.65) return this.fit();
    const [first = root] = root.parts.filter(part => !part.isEnd).sort((a, b) => b.last - b.index - a.last + a.index);
    const middle = root.width * k < this.size[0] || first === root ? root.width / 2 : first.x + first.width / 2;
    this.moveTo(this.size[0] / 2 - middle * k, -10, k);
  }

  // Pans to a row, unless it is in sight and can be read.
  bringIntoView(row) {
    if (this.work) return this.whenReady(() => this.bringIntoView(row));
    const box = this.boxOf(row), [width, height] = this.size, [x, y] = this.corner(box);
    if (!box.frame) return this.home();
    const [[left, top], [right]] = [[x, y], [x + box.width, y]].map(point => this.view.apply(point));
    const isInSight = left >= 0 && right <= width && top >= 0 && top + BOX_HEIGHT * this.view.k <= height;
    if (isInSight && this.view.k >= READABLE - 0.25) return;
    const k = Math.max(this.view.k, READABLE);
    this.moveTo(width / 2 - (x + box.width / 2) * k, Math.max((height - box.height * k) / 2, 30) - y * k, k);
  }

  setColours() {
    const {legend, paint} = colouring(this.measure, this.rows);
    this.paint = paint;
    this.legend.replaceChildren(...legend);
  }

  recolour() {
    if (this.work) return;
    this.setColours();
    this.draw();
  }

  // The part of the graph in the pane, with a margin of so many panes around it.
  window(margin) {
    return [-margin, 1 + margin].flatMap(share => this.view.invert(this.size.map(length => length * share)));
  }

  drawIfNeeded() {
    const [left, top, right, bottom] = this.window(0), {drawn, view: {k}} = this;
    const isCovered = drawn && left >= drawn[0] && top >= drawn[1] && right <= drawn[2] && bottom <= drawn[3];
    if (!isCovered || [TEXT_SCALE, INSIDE_SCALE].some(scale => k < scale !== this.drawnScale < scale) || k > 2 * this.drawnScale) this.draw();
  }

  draw() {
    if (this.work) return;
    const [left, top, right, bottom] = this.drawn = this.window(0.5), k = this.drawnScale = this.view.k;
    const [frames, wires, boxes] = [[], [], []], hits = new Set(this.hits.map(row => this.boxOf(row)));
    const chosen = this.selected && this.boxOf(this.selected);
    const visit = (frame, dx, dy) => {
      for (const wire of frame.wires) {
        if (wire.bottom + dy < top || wire.top + dy > bottom) continue;
        const isChosen = wire.ends.has(chosen), kind = `wire${isChosen ? " chosen" : ""}${wire.isLane ? " lane" : ""}${wire.hasHead ? " head" : ""}`;
        wires[isChosen ? "push" : "unshift"](svg("path", {class: kind, d: wire.path, transform: `translate(${dx} ${dy})`}));
      }
      for (const row of frame.parts) {
        const [x, y] = [dx + row.x, dy + row.y];
        if (x > right || y > bottom || x + row.width < left || y + row.height < top) continue;
        const showsInside = row.isFrame && (k >= INSIDE_SCALE || row.height * k > 60);
        const marks = `${row === chosen ? " chosen" : ""}${hits.has(row) ? " hit" : ""}`;
        const group = (className, ...content) => svg("g", {class: className + marks, "data-row": row.index, transform: `translate(${x} ${y})`}, ...content);
        const outline = style => svg("rect", {width: row.width, height: row.height, rx: row.isEnd && !row.isFrame ? BOX_HEIGHT / 2 : 6, style});
        if (showsInside) {
          frames.push(group(`layer-frame level${row.depth % 2}`, outline()));
          if (k >= TEXT_SCALE) boxes.push(group(`frame-title level${row.depth % 2}`, ...this.texts(row)));
          visit(row, x, y);
        } else {
          const {className = "", fill, ink, text} = this.paint(row), box = group(`box ${className}`, outline(fill && `fill: ${fill}`));
          if (k >= TEXT_SCALE) box.append(...this.texts(row, text));
          if (ink) box.style.color = ink;
          boxes.push(box);
        }
      }
    };
    if (this.rows[0].isFrame) visit(this.rows[0], 0, 0);
    this.scene.replaceChildren(...frames, ...wires, ...boxes);
  }

  texts(row, value) {
    const [title, below] = this.labels(row), x = row.children.length ? 10 + TOGGLE_ROOM : row.isEnd ? 14 : 10;
    const middle = (row.isFrame ? FRAME_TITLE : BOX_HEIGHT) / 2, y = below && !row.isFrame ? 17 : middle + 4.5;
    const found = [svg("title", {}, [row.path, row.about].filter(Boolean).join("\n")), svg("text", {class: "title", x, y}, title)];
    if (below && !row.isFrame) found.push(svg("text", {class: "below", x, y: 32}, below));
    if (value) found.push(svg("text", {class: "value", x: row.width - (row.isEnd ? 14 : 8), y: row.hasValueBelow ? 32 : y}, value));
    if (row.children.length) {
      const sign = svg("path", {d: `M9 ${middle - 7}h14v14h-14zM12 ${middle}h8${row.isFrame ? "" : "m-4 -4v8"}`});
      found.push(svg("g", {class: "fold"}, svg("title", {}, row.isFrame ? "Fold" : "Unfold"), svg("rect", {width: 30, height: 2 * middle}), sign));
    }
    return found;
  }
}
