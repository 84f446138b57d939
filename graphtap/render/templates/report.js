// What a report shows of a row: a card for each of its tensors and weights.
const byName = list => new Map(list.map(([name, probe, troubles]) => [name, {...probe, troubles}]));
const known = {tensors: byName(data.tensors), weights: byName(data.weights)}, MOST_CARDS = 40;

for (const row of rows) {
  for (const what in known) {
    for (const [grave] of row[what].flatMap(name => known[what].get(name).troubles)) markTrouble(row, 1 + grave);
  }
}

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

function cards(row) {
  const all = [
    ...row.tensors.map(name => [name, known.tensors.get(name), "Values"]),
    ...row.weights.map(name => [name, known.weights.get(name), "Weights"]),
  ];
  // Empty tensors, as a decoder's first caches are, come last.
  all.sort((a, b) => !a[1].values - !b[1].values);
  const rest = all.length > MOST_CARDS ? [element("p", "card faint", `and ${all.length - MOST_CARDS} more`)] : [];
  return [...all.slice(0, MOST_CARDS).map(item => card(...item)), ...rest];
}

document.getElementById("picture").addEventListener("click", ({target}) => {
  const path = target.closest("[data-layer]")?.dataset.layer;
  reveal(rows.find(row => row.kind === "layer" && row.path === path));
});
addEventListener("popstate", () => viewer.close());
