// A button that copies what `text()` gives. Elements with `data-copy` get one after them.
function copyButton(text, label = "Copy") {
  const button = Object.assign(document.createElement("button"), {className: "copy", textContent: label});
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
