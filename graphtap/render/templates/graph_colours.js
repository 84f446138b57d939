// Colours the layer graph by one of the page's measures, and writes the legend for it.
const darkMode = matchMedia("screen and (prefers-color-scheme: dark)");
// Larger is further from the page's background.
const RAMPS = {
  light: [[255, 249, 226], [254, 214, 138], [245, 146, 92], [190, 62, 104], [92, 28, 118]],
  dark: [[36, 42, 66], [82, 44, 122], [168, 60, 108], [236, 118, 62], [252, 208, 96]],
};
// The most powers of ten in a scale. Smaller values get its lowest colour.
const MOST_DECADES = 8;
// The class and the words for each value of a measure of faults, as measures.py numbers them.
const FAULTS = [["", "finite"], ["in-gradient", "in gradient"], ["spoiled", "not finite"], ["origin", "starts here"]], ORIGIN = 3;

const withPrefix = (x, unit) => {
  const power = clamp(Math.floor(Math.log10(x || 1) / 3), unit === "s" ? -2 : 0, unit === "s" ? 0 : 4);
  return `${Number((x / 1000 ** power).toPrecision(3))} ${["µ", "m", "", "k", "M", "G", "T"][power + 2]}${unit}`.trim();
};
const FORMATS = {
  number: short,
  count: x => withPrefix(x, ""),
  bytes: x => withPrefix(x, "B"),
  seconds: x => withPrefix(x, "s"),
  error: x => x >= 1e-3 && x < 100 ? `${Number((100 * x).toPrecision(2))}%` : x ? x.toExponential(1) : "0",
  fault: x => FAULTS[x][1],
};

// A measure's value for every row. A row with children has their sum or their largest.
function measured(measure, rows) {
  if (!measure.all) {
    const all = measure.all = measure.values.map(x => x === null ? null : Number(x));
    for (const {index, parent} of rows.slice(1).reverse()) {
      const [own, others] = [all[index], all[parent]];
      if (own !== null) all[parent] = others === null ? own : measure.adds ? others + own : Math.max(others, own);
    }
  }
  return measure.all;
}

function valueText(measure, x) {
  return x === null ? "" : Number.isNaN(x) ? "NaN" : x === Infinity ? "∞" : FORMATS[measure.unit](x);
}

const legendKey = (className, text) => element("span", "key", element("span", `swatch ${className}`), text);

// Gives `legend`, a list of elements, and `paint(row)`: a box's class, fill, ink and value.
function colouring(measure, rows) {
  if (!measure) {
    const families = data.families.filter(([family]) => rows.some(row => row.family === family));
    const tint = colour => `color-mix(in srgb, ${colour} 36%, var(--paper))`;
    const fills = new Map(families.map(([family, , colour]) => [family, tint(colour)]));
    const legend = families.map(([family, text]) => {
      const key = legendKey("", text);
      key.firstChild.style.background = fills.get(family);
      return key;
    });
    return {legend, paint: row => ({fill: fills.get(row.family)})};
  }
  const values = measured(measure, rows), about = element("span", "about", measure.about);
  if (measure.unit === "fault") {
    const legend = [...FAULTS.filter((_, x) => !x || values.includes(x)).map(key => legendKey(...key)).reverse(), about];
    const text = row => values[row.index] === ORIGIN && row.children.length ? "starts inside" : valueText(measure, values[row.index] || null);
    return {legend, paint: row => ({className: FAULTS[values[row.index] ?? 0][0], text: text(row)})};
  }
  // Sums grow with what a box holds, so their scale is that of the boxes that show.
  const scaled = rows.filter(row => measure.adds ? row.shownAs === row && !row.isFrame : !row.children.length);
  const sizes = scaled.map(row => values[row.index]).filter(x => x > 0 && x < Infinity).sort((a, b) => a - b);
  const high = Math.max(sizes.at(-1) ?? 1, measure.least), ramp = RAMPS[darkMode.matches ? "dark" : "light"];
  const low = clamp(sizes[0] ?? 0, high / 10 ** (measure.adds ? 3 : MOST_DECADES), high / (measure.least ? 1000 : 2));
  const bar = element("span", "ramp");
  bar.style.background = `linear-gradient(to right, ${ramp.map(colour => `rgb(${colour})`)})`;
  const ends = [`${sizes[0] < low || values.includes(0) ? "≤ " : ""}${valueText(measure, low)}`, valueText(measure, high)];
  const legend = [
    element("span", "key scale", ends[0], bar, `${ends[1]}, log scale`),
    ...values.some(x => x !== null && !Number.isFinite(x)) ? [legendKey("spoiled", "NaN or infinite")] : [],
    ...scaled.some(row => values[row.index] === null) ? [legendKey("", "none")] : [],
    about,
  ];
  const paint = row => {
    const x = values[row.index], text = valueText(measure, x);
    if (x === null || !Number.isFinite(x)) return {className: x === null ? "" : "spoiled", text};
    const place = clamp(Math.log(x / low) / Math.log(high / low), 0, 1) * (ramp.length - 1), stop = Math.min(Math.floor(place), ramp.length - 2);
    const [r, g, b] = ramp[stop].map((part, i) => Math.round(part + (ramp[stop + 1][i] - part) * (place - stop)));
    return {fill: `rgb(${r}, ${g}, ${b})`, ink: 0.3 * r + 0.59 * g + 0.11 * b > 135 ? "#14181e" : "white", text};
  };
  return {legend, paint};
}
