// Thumbnails of feature and attention maps, and the dialog that shows one at full size.
const viewer = document.getElementById("viewer");
const LEFT_OUT = -1, LEFT_OUT_COLOUR = [72, 76, 86], LABEL_HEIGHT = 12, MOST_CELL = 44;
const rgb = colour => `rgb(${colour})`;

// The inverse of `pack` in packed_weights.py.
async function unpack([codes]) {
  const bytes = Uint8Array.from(atob(codes), letter => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const planes = new Uint8Array(await new Response(stream).arrayBuffer()), count = planes.length / 2;
  return new Float32Array(count).map((_, i) => {
    const code = planes[i] * 256 + planes[count + i], step = code - 2;
    if (code < 2) return code ? LEFT_OUT : 0;
    return code === 65535 ? NaN : (1000 + step % 9000) * 10 ** (Math.floor(step / 9000) - 10);
  });
}

let unpacked = {};
function weightsOf(head) {
  if (unpacked.head !== head) unpacked = {head, weights: unpack(head)};
  return unpacked.weights;
}

function pairText({labels, full, heads}, index, weights, cell) {
  const [query, key] = cell.map((at, axis) => labels[axis].length ? `${labels[axis][at].trim() || "␣"} (${at})` : at);
  const weight = weights[cell[0] * full[1] + cell[1]];
  const shown = weight === LEFT_OUT ? `at most ${short(heads[index][1])}` : weight ? weight.toPrecision(4) : weight;
  return `${query} → ${key}: ${shown}`;
}

// The row and column under the pointer. A picture is painted from the nearest whole pixel.
function cellAt({clientX, clientY}, picture, [high, wide]) {
  const {top, left, height, width} = picture.getBoundingClientRect();
  return [[clientY, top, height, high], [clientX, left, width, wide]].map(([at, start, length, count]) =>
    clamp(Math.floor((Math.floor(at) + 0.5 - Math.round(start)) * count / length), 0, count - 1));
}

// A thumbnail's cell may stand for a block of pairs, and has the colour of the strongest.
function strongest({size, full}, weights, cell) {
  const [rows, columns] = cell.map((at, axis) => {
    const step = Math.ceil(full[axis] / size[axis]);
    return Array.from({length: Math.min(step, full[axis] - at * step)}, (_, i) => at * step + i);
  });
  const weight = ([row, column]) => weights[row * full[1] + column];
  const pairs = rows.flatMap(row => columns.map(column => [row, column]));
  return pairs.reduce((best, pair) => weight(pair) > weight(best) || isNaN(weight(pair)) ? pair : best);
}

function cutOut(picture, {url, numbers}, index, width, height) {
  Object.assign(picture.style, {
    width: `${width}px`, height: `${height}px`,
    background: `url("${url}") ${-index * width}px 0 / ${numbers.length * width}px ${height}px`,
  });
  return picture;
}

function thumbnailSize({kind, size: [high, wide]}) {
  if (kind === "sequence") return [Math.min(wide * 16, 512), Math.min(high * 12, 96)];
  // Whole pixels for each cell, so that the pointer is on the cell that it seems to be on.
  if (kind === "attention") return [wide, high].map(n => n * clamp(Math.round(112 / n), 1, 28));
  return [wide, high].map(n => Math.max(Math.round(n * 78 / Math.max(high, wide)), 8));
}

function thumbnails(name, tiles) {
  const {kind, numbers, labels: [queries], caption} = tiles;
  const figures = numbers.map((number, i) => {
    const tile = cutOut(element("button", "tile"), tiles, i, ...thumbnailSize(tiles));
    tile.ariaLabel = `Enlarge ${mapName(tiles, i)}`;
    tile.addEventListener("click", () => enlarge(name, tiles, i));
    if (kind === "attention") tile.addEventListener("mousemove", async event => {
      const cell = cellAt(event, tile, tiles.size), weights = await weightsOf(tiles.heads[i]);
      tile.title = pairText(tiles, i, weights, strongest(tiles, weights, cell));
    });
    return element("figure", "", tile, element("figcaption", "", kind === "sequence" ? "" : number));
  });
  const captions = kind === "attention" && queries.length ? [caption, `Tokens: ${queries.join(" ")}`] : [caption];
  return [element("div", `tiles ${kind}`, ...figures), ...captions.map(text => element("p", "caption", text))];
}

function mapName({kind, numbers}, index) {
  return kind === "sequence" ? "channels by position" : `${kind === "attention" ? "head" : "channel"} ${numbers[index]}`;
}

function colourBar(tiles, index, leavesOut) {
  const peak = tiles.peaks[index], colours = data.colours[tiles.signed ? "signed" : "rising"];
  const ramp = element("div", "ramp");
  ramp.style.background = `linear-gradient(to right, ${colours.map(rgb)})`;
  const value = share => peak * (tiles.kind === "attention" ? share ** 2 : tiles.signed ? 2 * share - 1 : share);
  const ticks = (peak ? [0, 0.25, 0.5, 0.75, 1] : [tiles.signed / 2]).map(share => {
    const tick = element("span", "", short(value(share)));
    tick.style.left = `${100 * share}%`;
    return tick;
  });
  const keys = [
    [tiles.nan[index], data.colours.nan, "NaN"],
    [tiles.infinite[index], data.colours.infinite, "infinite"],
    [leavesOut, LEFT_OUT_COLOUR, `at most ${short(tiles.heads[index]?.[1] ?? 0)}, left out to keep the file small`],
  ].filter(([shown]) => shown).map(([, colour, text]) => {
    const swatch = element("span", "swatch");
    swatch.style.background = rgb(colour);
    return element("span", "", swatch, text);
  });
  return [element("div", "colour-bar", ramp, ...ticks), ...keys];
}

function paintedHead(tiles, index, weights, leavesOut) {
  const [height, width] = tiles.full, peak = tiles.peaks[index] || 1;
  const canvas = Object.assign(element("canvas"), {width, height}), image = new ImageData(width, height);
  image.data.fill(255);
  weights.forEach((weight, i) => {
    const shade = Math.round(255 * Math.sqrt(clamp(weight / peak, 0, 1)));
    const own = isNaN(weight) ? data.colours.nan : data.colours.rising[shade];
    image.data.set(leavesOut && weight === LEFT_OUT ? LEFT_OUT_COLOUR : own, 4 * i);
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

// As many of an axis's labels as have room. An axis without names gets its positions.
function axisLabels(className, names, count, length) {
  const cell = length / count, step = Math.ceil((names.length ? LABEL_HEIGHT : 2 * LABEL_HEIGHT) / cell - 1e-6);
  const axis = element("div", className);
  for (let at = 0; at + step <= count; at += step) {
    const label = axis.appendChild(element("span", "", names.length ? names[at].trim() || "␣" : at));
    label.dataset.at = at;
    label.style[className === "queries" ? "height" : "width"] = `${step * cell}px`;
    label.style.lineHeight = `${Math.max(cell, LABEL_HEIGHT)}px`;
  }
  return axis;
}

function enlargedSize({kind, size, full, labels}, whole) {
  const margin = labels[0].length ? 110 : 50;
  const room = [innerHeight - 200 - (labels[1].length ? 80 : 30), innerWidth - 90 - margin].map(n => Math.max(n, 160));
  if (kind === "sequence") return [size[0] * clamp(Math.floor(room[0] / size[0]), LABEL_HEIGHT, MOST_CELL), Math.min(size[1] * MOST_CELL, room[1])];
  const fitting = Math.min(room[0] / full[0], room[1] / full[1]);
  if (kind === "features") return full.map(n => Math.max(Math.round(n * fitting), 8));
  const least = whole ? 0 : labels.some(names => names.length) ? LABEL_HEIGHT : 1;
  return full.map((n, axis) => {
    const cell = clamp(full[0] === full[1] ? fitting : room[axis] / n, least, MOST_CELL);
    return Math.round(n * (cell < 1 ? cell : Math.floor(cell)));
  });
}

// Pointing, or the arrow keys, read out a pair and mark its tokens.
function followPointer(tiles, index, weights, picture, axes, shown) {
  const cursor = picture.appendChild(element("div", "cursor"));
  const point = cell => {
    shown.cell = cell;
    viewer.querySelector("output").textContent = pairText(tiles, index, weights, cell);
    const [high, wide] = tiles.full.map(n => 100 / n);
    cursor.style.cssText = `top: ${cell[0] * high}%; left: ${cell[1] * wide}%; height: ${high}%; width: ${wide}%`;
    axes.forEach((axis, i) => {
      axis.querySelector(".pointed")?.classList.remove("pointed");
      axis.querySelector(`[data-at="${cell[i]}"]`)?.classList.add("pointed");
    });
  };
  picture.addEventListener("mousemove", event => point(cellAt(event, picture, tiles.full)));
  viewer.onkeydown = event => {
    const step = {ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1]}[event.key];
    if (!step) return;
    event.preventDefault();
    point(shown.cell?.map((at, axis) => clamp(at + step[axis], 0, tiles.full[axis] - 1)) ?? [0, 0]);
    cursor.scrollIntoView({block: "nearest", inline: "nearest"});
  };
  if (shown.cell) point(shown.cell);
  else viewer.querySelector("output").textContent = "Rows attend to columns. Point at a cell, or use the arrow keys.";
}

// `shown` lasts from one head to the next: the cell pointed at, and whether the whole map is fitted.
async function enlarge(name, tiles, index, shown = {}) {
  const isAttention = tiles.kind === "attention", part = selector => viewer.querySelector(selector);
  const weights = isAttention ? await weightsOf(tiles.heads[index]) : null;
  const leavesOut = isAttention && tiles.heads[index][1] > 1e-7;
  const [height, width] = enlargedSize(tiles, shown.whole), picture = element("div", "map");
  const counts = tiles.kind === "sequence" ? [tiles.size[0], tiles.full[1]] : tiles.full;
  const axes = [["queries", height], ["keys", width]].map(([side, length], i) => axisLabels(side, tiles.labels[i], counts[i], length));
  viewer.onkeydown = null;
  if (isAttention) {
    picture.append(paintedHead(tiles, index, weights, leavesOut));
    Object.assign(picture.style, {width: `${width}px`, height: `${height}px`});
    followPointer(tiles, index, weights, picture, axes, shown);
  } else {
    cutOut(picture, tiles, index, width, height);
    const isAveraged = counts.some((n, axis) => n > tiles.size[axis]);
    part("output").textContent = counts.join("×") + (isAveraged ? `, averaged down to ${tiles.size.join("×")}` : "");
  }
  const choices = tiles.numbers.map((number, i) => {
    const choice = Object.assign(element("button", "", number), {ariaPressed: i === index, ariaLabel: mapName(tiles, i)});
    choice.addEventListener("click", () => enlarge(name, tiles, i, shown));
    return choice;
  });
  part("h3").replaceChildren(...breakable(name), `: ${mapName(tiles, index)}`);
  part(".choices").replaceChildren(...(choices.length > 1 ? [isAttention ? "Head" : "Channel", ...choices] : []));
  part(".legend").replaceChildren(...colourBar(tiles, index, leavesOut));
  part(".frame").replaceChildren(element("div", "corner"), axes[1], axes[0], picture);
  part(".whole").hidden = String(enlargedSize(tiles, true)) === String(enlargedSize(tiles, false));
  part(".whole").ariaPressed = Boolean(shown.whole);
  part(".whole").onclick = () => enlarge(name, tiles, index, {...shown, whole: !shown.whole});
  if (!viewer.open) {
    viewer.showModal();
    part(".frame").scrollTo(0, 0);
  }
  if (choices.length > 1) choices[index].focus();
}

viewer.addEventListener("click", ({target}) => (target === viewer || target.matches(".close")) && viewer.close());
