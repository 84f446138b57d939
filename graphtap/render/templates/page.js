// What every page with a script has: helpers, Copy buttons, and buttons that save charts.

// Text goes in only as text nodes, so no name can become markup.
function element(tag, className, ...content) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...content);
  return made;
}

// A name that can wrap between its parts.
const breakable = name => name.split(/(?<=[^\W_][/._])(?=[^\W_])/).flatMap((part, i) => i ? [element("wbr"), part] : [part]);
const clamp = (x, low, high) => Math.min(Math.max(x, low), high);
const short = x => String(Number(x.toPrecision(3)) && (Math.abs(x) < 1e-3 || Math.abs(x) >= 1e6)
  ? x.toExponential(1) : Number(x.toPrecision(3)));

// A button that copies what `text()` gives. Elements with `data-copy` get one after them.
function copyButton(text, label = "Copy") {
  const button = element("button", "copy", label);
  button.addEventListener("click", () => {
    // A notebook's frame may not use navigator.clipboard.
    const fill = event => {
      event.clipboardData.setData("text/plain", text());
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    button.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
    document.removeEventListener("copy", fill);
    setTimeout(() => button.textContent = label, 1500);
  });
  return button;
}

for (const item of document.querySelectorAll("[data-copy]")) {
  item.after(copyButton(() => item.dataset.copy || item.textContent));
}

// Charts and figures carry their own colours and fonts, so their markup is a whole file.
for (const figure of document.querySelectorAll("[data-save]")) {
  const button = element("button", "save", "Save SVG");
  button.addEventListener("click", () => {
    const text = new XMLSerializer().serializeToString(figure.querySelector("svg"));
    const href = URL.createObjectURL(new Blob([text], {type: "image/svg+xml"}));
    Object.assign(element("a"), {href, download: `${figure.dataset.save}.svg`}).click();
  });
  figure.after(button);
}
