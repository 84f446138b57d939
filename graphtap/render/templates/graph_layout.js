// Places the boxes and arrows of the layer graph.
//
// An open row is a frame, whose children dagre lays out on their own. An arrow that crosses a
// frame's border passes through a port there. So no layout is larger than one frame, and equal
// frames, as in a stack of transformer blocks, share one.
const BOX_HEIGHT = 40, FRAME_TITLE = 28, FRAME_MARGIN = 14, RANK_GAP = 24, LANE_GAP = 9;
const dagreResults = new Map();

// Gives each row `shownAs`, which is itself or the closed row that hides it, and each shown row its
// `width`, `height`, `x` and `y` within its `frame`. A frame also gets `parts` and `wires`. After each
// frame it yields the share that is done.
function* layOut(rows, boxWidth) {
  const frames = [];
  for (const row of rows) {
    const parent = rows[row.parent];
    row.frame = parent?.split ? parent.frame : parent;
    row.shownAs = !row.frame || row.frame.isFrame ? row : row.frame.shownAs;
    row.isFrame = row.shownAs === row && !row.split && row.children.length > 0 && (row.open || !parent);
    if (row.isFrame) frames.push(Object.assign(row, {parts: [], edges: new Map(), ports: new Map()}));
    if (row.shownAs === row && !row.split) row.frame?.parts.push(row);
  }
  const targetsOf = new Map();
  for (const row of rows) {
    for (const {shownAs: source} of row.sources) {
      if (source !== row.shownAs) targetsOf.set(source, (targetsOf.get(source) ?? new Set()).add(row.shownAs));
    }
  }
  for (const [source, targets] of targetsOf) addEdges(source, [...targets]);
  for (const [done, frame] of frames.reverse().entries()) {
    frame.parts.sort((a, b) => a.order - b.order);
    for (const part of frame.parts) if (!part.isFrame) Object.assign(part, {width: boxWidth(part), height: BOX_HEIGHT});
    placeParts(frame, frame.frame ? boxWidth(frame) : 0);
    if (frame.frame) yield done / frames.length;
  }
}

const isWithin = (row, outer) => outer.index <= row.index && row.index <= outer.last;

// Cuts each arrow from `source` into one edge for each frame that it passes. Arrows with the same
// targets share a port.
function addEdges(source, targets) {
  const ports = new Map();
  const portOf = (row, side) => {
    if (!row.isFrame) return "";
    if (!ports.has(row)) ports.set(row, side + targets.filter(t => isWithin(t, row) === (side === "in")).map(t => t.index));
    return ports.get(row);
  };
  for (const target of targets) {
    const add = (frame, from, to) => {
      const [fromPort, toPort] = [[from, "out", "in"], [to, "in", "out"]].map(([row, inner, own]) => portOf(row, row === frame ? own : inner));
      const key = [from.index, fromPort, to.index, toPort].join(" ");
      if (!frame.edges.has(key)) frame.edges.set(key, {from, fromPort, to, toPort, ends: new Set()});
      frame.edges.get(key).ends.add(source).add(target);
    };
    let from = source, to = target;
    for (; !isWithin(target, from.frame); from = from.frame) add(from.frame, from, from.frame);
    for (; to.frame !== from.frame; to = to.frame) add(to.frame, to.frame, to);
    add(from.frame, from, to);
  }
}

// A tensor that many layers read, as a mask, would be a fan of long arrows. Its long edges get one
// lane beside the parts instead, and so do those into a box that many layers write to.
function assignLanes(edges, count) {
  const depths = new Array(count).fill(0);
  const inner = edges.filter(edge => edge.v < edge.w && edge.w < count).sort((a, b) => a.w - b.w);
  for (const {v, w} of inner) depths[w] = Math.max(depths[w], depths[v] + 1);
  const below = Math.max(...depths) + 1, span = ({v, w}) => (depths[w] ?? below) - (depths[v] ?? -1);
  return [["v", -1], ["w", 1]].map(([end, side]) => {
    let lanes = 0;
    for (const hub of new Set(edges.map(edge => edge[end]))) {
      const own = edges.filter(edge => edge[end] === hub && !edge.lane).sort((a, b) => span(a) - span(b));
      const long = own.slice(1).filter(edge => span(edge) > 2);
      if (long.length < 3) continue;
      lanes++;
      for (const edge of long) edge.lane = side * lanes;
    }
    return lanes * LANE_GAP;
  });
}

// dagre's centres for boxes of `sizes` and for `ports`, and its points for each of `pairs`.
function runDagre(sizes, ports, pairs) {
  const key = JSON.stringify([sizes, ports, pairs]);
  if (!dagreResults.has(key)) {
    const graph = new libraries.Graph().setGraph({ranksep: RANK_GAP, nodesep: 20, edgesep: 14});
    const all = [...sizes, ...ports.map(() => [0, 0])];
    all.forEach(([width, height], id) => graph.setNode(`${id}`, {width: width || 1, height: height || 1}));
    for (const [v, w] of pairs) graph.setEdge(`${v}`, `${w}`, {});
    // Heavy edges hold the ports in the first rank and the last.
    ports.forEach((side, i) => {
      const ends = [side, `${sizes.length + i}`];
      graph.setNode(side, {width: 1, height: 1}).setEdge(...side === "in" ? ends : ends.reverse(), {weight: pairs.length + 1});
    });
    libraries.layout(graph);
    dagreResults.set(key, [all.map((_, id) => graph.node(`${id}`)), pairs.map(([v, w]) => graph.edge(`${v}`, `${w}`).points)]);
  }
  return dagreResults.get(key);
}

function placeParts(frame, leastWidth) {
  const {parts} = frame, ports = [];
  const idOf = (row, port) => row !== frame ? parts.indexOf(row) : parts.length + (ports.includes(port) ? ports.indexOf(port) : ports.push(port) - 1);
  const edges = [...frame.edges.values()].map(edge => Object.assign(edge, {v: idOf(edge.from, edge.fromPort), w: idOf(edge.to, edge.toPort)}));
  const [leftLanes, rightLanes] = assignLanes(edges, parts.length), laid = edges.filter(edge => !edge.lane);
  const sides = ports.map(port => port.startsWith("in") ? "in" : "out");
  const [centres, routes] = runDagre(parts.map(part => [part.width, part.height]), sides, laid.map(edge => [edge.v, edge.w]));
  const xs = [...centres.flatMap(c => [c.x - c.width / 2, c.x + c.width / 2]), ...routes.flat().map(point => point.x)];
  const ys = centres.flatMap(c => [c.y - c.height / 2, c.y + c.height / 2]);
  const [left, right] = [Math.min(...xs), Math.max(...xs)], used = leftLanes + right - left + rightLanes;
  frame.width = Math.max(used + 2 * FRAME_MARGIN, leastWidth);
  const dx = (frame.width - used) / 2 + leftLanes - left, dy = FRAME_TITLE + (sides.includes("in") ? -6 : 6) - Math.min(...ys);
  frame.height = Math.max(...ys) + dy + (sides.includes("out") ? 0 : FRAME_MARGIN);
  parts.forEach((part, id) => Object.assign(part, {x: centres[id].x + dx - part.width / 2, y: centres[id].y + dy - part.height / 2}));
  ports.forEach((port, i) => frame.ports.set(port, centres[parts.length + i].x + dx));
  // An arrow runs straight down through a rank, and bends only between two.
  const halves = new Map();
  for (const {y, height} of centres) halves.set(y, Math.max(halves.get(y) ?? 0, height / 2));
  const rankEdge = ({y}, side) => y + dy + side * halves.get(y);
  const xOf = (row, port) => row === frame ? frame.ports.get(port) : row.x + (port ? row.ports.get(port) : row.width / 2);
  frame.wires = edges.map(edge => {
    const {from, to, v, w} = edge, route = routes[laid.indexOf(edge)];
    const start = [xOf(from, edge.fromPort), from === frame ? 0 : from.y + from.height];
    const end = [xOf(to, edge.toPort), to === frame ? frame.height : to.y];
    const [leaves, arrives] = [[start[0], rankEdge(centres[v], 1)], [end[0], rankEdge(centres[w], -1)]];
    let path;
    if (edge.lane) {
      const x = dx + (edge.lane < 0 ? left : right) + edge.lane * LANE_GAP, [high, low] = [leaves[1] + 7, arrives[1] - 14];
      path = `M${start}V${high}H${x}V${low}H${end[0]}V${end[1]}`;
    } else if (centres[w].y <= centres[v].y) {
      path = `M${route.map(({x, y}) => [x + dx, y + dy]).join("L")}`;
    } else {
      const passed = route.slice(1, -1).filter(point => halves.has(point.y));
      const points = [start, leaves, ...passed.flatMap(point => [-1, 1].map(side => [point.x + dx, rankEdge(point, side)]))];
      if (!edge.toPort) arrives[0] = end[0] += clamp((points.at(-1)[0] - end[0]) / 3, 16 - to.width / 2, to.width / 2 - 16);
      if (!edge.toPort) arrives[1] -= 6;
      path = curve([...points, arrives, end]);
    }
    return {path, ends: edge.ends, isLane: Boolean(edge.lane), hasHead: !edge.toPort, top: Math.min(start[1], end[1]), bottom: Math.max(start[1], end[1])};
  });
}

function curve(points) {
  return `M${points[0]}` + points.slice(1).map(([x, y], i) => {
    const [before, middle] = [points[i][0], (points[i][1] + y) / 2];
    return x === before ? `V${y}` : `C${before},${middle} ${x},${middle} ${x},${y}`;
  }).join("");
}
