// Puts new content on the page without disturbing what the user is doing.
import { fill, h } from "./dom.js";

/** Fields that hold typing which has not reached the URL yet. */
const unsent = new WeakSet();
addEventListener("input", (event) => unsent.add(event.target), true);
for (const name of ["change", "focusout"])
  addEventListener(name, (event) => unsent.delete(event.target), true);

let press = null;
addEventListener(
  "pointerdown",
  (event) => {
    // A list that drops down swallows the release.
    if (event.button === 0 && !event.target.closest("select")) press ??= Promise.withResolvers();
  },
  true,
);
for (const name of ["pointerup", "pointercancel", "pointermove"]) {
  addEventListener(name, (event) => {
    if (!press || event.buttons) return;
    setTimeout(press.resolve); // after the click that follows the release
    press = null;
  });
}

/** Waits while a button is down: a click is lost if its target moves or is replaced meanwhile. */
export async function released() {
  while (press) await press.promise;
}

export function holdsSelection(element) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(element, true);
}

/**
 * Like `fill`, but an element that is there already is changed in place. It keeps its focus, caret,
 * typing and listeners, and its place among its siblings.
 */
export function patch(element, ...children) {
  const spare = Map.groupBy([...element.childNodes], identity);
  const pairs = [...h("div", children).childNodes].map((fresh) => [
    spare.get(identity(fresh))?.shift(),
    fresh,
  ]);
  for (const node of [...spare.values()].flat()) node.remove();
  let previous = null;
  for (const [old, fresh] of pairs) {
    if (old) update(old, fresh);
    else element.insertBefore(fresh, previous ? previous.nextSibling : element.firstChild);
    previous = old ?? fresh;
  }
}

function identity(node) {
  const key = node.dataset?.key ?? (node.nodeName === "OPTION" ? node.value : node.name);
  return `${node.nodeName} ${key}`;
}

function update(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  const isField = old.matches("input, select");
  const value = unsent.has(old) ? old.value : fresh.value;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const wanted = fresh.getAttribute(name);
    if (wanted === null) old.removeAttribute(name);
    else if (wanted !== old.getAttribute(name)) old.setAttribute(name, wanted);
  }
  patch(old, [...fresh.childNodes]);
  if (isField && old.value.trim() !== value.trim()) old.value = value;
}

/**
 * Like `fill`, for content with canvases, which cannot be patched. It carries over the focus and
 * how far each table is scrolled. Charts restore their own readouts from the page's memory.
 */
export function replace(element, ...children) {
  const stops = () => [...element.querySelectorAll("a, button, summary, [tabindex]")];
  const label = (stop) => stop.ariaLabel ?? stop.href ?? stop.textContent;
  const focused = document.activeElement;
  const alike = () => stops().filter((stop) => label(stop) === label(focused));
  const index = element.contains(focused) ? alike().indexOf(focused) : -1;
  const scrollers = () => [...element.querySelectorAll(".scrolls, pre")];
  const offsets = scrollers().map((scroller) => scroller.scrollLeft);
  fill(element, children);
  scrollers().forEach((scroller, n) => (scroller.scrollLeft = offsets[n] ?? 0));
  if (index >= 0) (alike()[index] ?? stops()[0])?.focus({ preventScroll: true });
}
