// Building the page. A string always becomes a text node, never markup.

/** @typedef {Record<string, string | number>} Attributes */
/** @typedef {Node | string | null | (Node | string | null)[]} Child */

/** @type {<E extends Element>(node: E, attributes: Attributes, children: Child[]) => E} */
function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, `${value}`);
  for (const child of children.flat()) if (child !== null) node.append(child);
  return node;
}

/** @type {<K extends keyof HTMLElementTagNameMap>(tag: K, attributes?: Attributes, ...children: Child[]) => HTMLElementTagNameMap[K]} */
export function html(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  // After Back, a browser would restore a control's value, but not what the page drew from it.
  if (["input", "select", "textarea"].includes(tag)) node.setAttribute("autocomplete", "off");
  return filled(node, attributes, children);
}

/** @type {(tag: string, attributes?: Attributes, ...children: Child[]) => SVGElement} */
export function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** @type {(node: Element, ...children: Child[]) => void} */
export function refill(node, ...children) {
  node.replaceChildren();
  filled(node, {}, children);
}

/** @type {(text: string) => HTMLElement} */
export const note = (text) => html("p", { class: "note" }, text);

/** @type {(...content: Child[]) => HTMLElement} */
export const warning = (...content) => html("p", { class: "warning" }, ...content);

/** @type {(id: string, title: string, explanation: string, ...content: Child[]) => HTMLElement} */
export function section(id, title, explanation, ...content) {
  return html("section", { id }, html("h2", {}, title), note(explanation), ...content);
}

/**
 * What a model wrote. An untrained one may write only blanks, which would look like nothing.
 * @type {(text: string, content?: Child) => HTMLElement}
 */
export function sampleBox(text, content) {
  if (!text.trim()) {
    const blanks = /[^\n]/.test(text) ? "nothing but white space" : "nothing but line breaks";
    return html("pre", { class: "note" }, `(${text ? blanks : "nothing"})`);
  }
  const [, breaks, rest] = text.match(/^(\n*)(.*)$/s) ?? ["", "", text];
  const marked = [...breaks].map((character) => html("span", { class: "break" }, character));
  return html("pre", {}, content ?? [...marked, rest]);
}

/** @type {(index: number) => string} */
export const colour = (index) => `var(--colour-${index % 8})`;

/** @type {(name: string, index: number) => HTMLElement} */
export function labelled(name, index) {
  return html(
    "span",
    {},
    html("span", { class: "swatch", style: `background:${colour(index)}` }),
    name,
  );
}

/**
 * On a narrow screen each row becomes a card, so every cell carries its heading.
 * @type {(headings: string[], rows: Child[][]) => HTMLElement}
 */
export function table(headings, rows) {
  const head = html(
    "tr",
    {},
    headings.map((text) => html("th", {}, text)),
  );
  const body = rows.map((row) =>
    html(
      "tr",
      {},
      row.map((cell, i) => html("td", { "data-heading": headings[i] }, cell)),
    ),
  );
  return html(
    "div",
    { class: "table" },
    html("table", {}, html("thead", {}, head), html("tbody", {}, body)),
  );
}

/**
 * A drop-down list, hidden if there is no choice. `show` is called at once.
 * @type {(label: string, options: string[], show: (index: number) => void, first?: number) => HTMLElement}
 */
export function chooser(label, options, show, first = 0) {
  const select = html(
    "select",
    { "aria-label": label },
    options.map((text) => html("option", {}, text)),
  );
  select.onchange = () => show(select.selectedIndex);
  select.hidden = options.length < 2;
  select.selectedIndex = first;
  show(first);
  return select;
}
