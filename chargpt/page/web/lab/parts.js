// What the lab's form and its cards share: asking the server, and a few controls.

import { html } from "../dom.js";
import { link } from "../following.js";

const CLOSED = "The lab is not answering. If it was closed, start it again: this tab will find it.";

/**
 * Nothing is sent without a live connection, since anyone may have taken the port.
 * @type {(path: string, body: object) => Promise<any>}
 */
export async function ask(path, body) {
  const options =
    body instanceof FormData
      ? { body }
      : { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  const response = link.key
    ? await fetch(`/${path}?key=${link.key}`, { method: "POST", ...options }).catch(() => null)
    : null;
  if (!response?.ok) throw new Error(response ? await response.text() : CLOSED);
  return response.json();
}

/** @type {(error: unknown) => string} */
export const messageOf = (error) => (error instanceof Error ? error.message : `${error}`);

/** @type {() => HTMLElement} */
export const problemBox = () => html("p", { class: "problem", role: "alert" });

/**
 * Text is replaced only if it changes, so that it can be selected, and is announced once.
 * @type {(node: Element, text: string) => void}
 */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/**
 * A button that is deaf until its work is done. It is not disabled, which would lose the focus.
 * @type {(label: string, problem: Element, work: () => unknown) => HTMLButtonElement}
 */
export function action(label, problem, work) {
  const button = html("button", { type: "button" }, label);
  button.onclick = async () => {
    if (button.hasAttribute("aria-busy")) return;
    button.setAttribute("aria-busy", "true");
    setText(problem, "");
    try {
      await work();
    } catch (error) {
      setText(problem, messageOf(error));
    }
    button.removeAttribute("aria-busy");
  };
  return button;
}

/** @type {(code: HTMLElement, problem: Element) => HTMLElement} */
export function copyable(code, problem) {
  const button = action("Copy", problem, async () => {
    await navigator.clipboard.writeText(code.textContent ?? "");
    button.textContent = "Copied";
    setTimeout(() => setText(button, "Copy"), 1500);
  });
  return html("div", { class: "copyable" }, code, button);
}

/**
 * What was chosen stays chosen, if it is still there.
 * @type {(select: HTMLSelectElement, options: [value: string, label: string][]) => void}
 */
export function offer(select, options) {
  const present = [...select.options].map((option) => [option.value, option.textContent]);
  if (JSON.stringify(present) === JSON.stringify(options)) return;
  const chosen = select.value;
  select.replaceChildren(...options.map(([value, label]) => html("option", { value }, label)));
  if (options.some(([value]) => value === chosen)) select.value = chosen;
}
