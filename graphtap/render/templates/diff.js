// What a diff's page shows of a row: the culprits inside it, and its own pairs.
const MOST_CULPRITS = 10;
for (const [at] of data.culprits) if (at !== null) markTrouble(rows[at], 2);

// A cause has `code` in it.
const withCode = text => text.split(/`([^`]+)`/).map((part, i) => i % 2 ? element("code", "", part) : part);

function cards(row) {
  const inside = ([at]) => at !== null && isWithin(rows[at], row);
  const culprits = data.culprits.filter(inside).slice(0, MOST_CULPRITS).map(([at, effect, cause]) => element(
    "div", "bad",
    element("b", "", "Culprit "), at === row.index ? "" : element("code", "", rowLink(rows[at])),
    ` (${effect} of the effect)`, element("div", "", ...withCode(cause)),
  ));
  // A layer shows the pair at its end.
  const own = data.pairs.filter(inside).slice(row.children.length ? -1 : 0);
  const pairs = own.map(([, tensor, reference, total, local]) => {
    const entries = [["In B", tensor], ["In A", reference], ["Total error", total], ["Local error", local]];
    const list = entries.filter(([, text]) => text).flatMap(([term, text]) => [element("dt", "", term), element("dd", "", ...breakable(text))]);
    return element("div", "card", element("b", "", row.children.length ? "Its last pair" : "Pair"), element("dl", "", ...list));
  });
  return [...culprits, ...pairs.length || row.isEnd ? pairs : [element("p", "card faint", "No tensor here has a pair of its own.")]];
}
