// What a view knows of the page that it is drawn on.
import { h } from "./dom.js";

/** These follow the user from one view to the next. */
const KEPT = ["run", "steps", "ranks", "attempts"];

export function address(view, params) {
  const given = Object.entries(params).filter(([, value]) => value != null && value !== "");
  return `#/${view}${given.length ? "?" : ""}${new URLSearchParams(given)}`;
}

export class Page {
  #cleanups = [];

  /** A report has no `view`: it is all views at once, and leads nowhere. */
  constructor(view = null, params = {}) {
    this.view = view;
    this.params = params;
    /** State that should outlive a redraw with newer data, such as a cursor. */
    this.memory = {};
  }

  address(view, params = {}) {
    return address(view, {
      ...Object.fromEntries(KEPT.map((k) => [k, this.params[k]])),
      ...params,
    });
  }

  link(view, params, ...children) {
    return this.view ? h("a", { href: this.address(view, params) }, children) : h("span", children);
  }

  go(view, params) {
    if (this.view) location.hash = this.address(view, params);
  }

  change(params) {
    this.go(this.view, { ...this.params, ...params });
  }

  /** Calls `draw(width)` once `element` is laid out, and whenever its width changes. */
  whenSized(element, draw) {
    let known = 0;
    const observer = new ResizeObserver(() => {
      if (element.clientWidth && element.clientWidth !== known) draw((known = element.clientWidth));
    });
    observer.observe(element);
    this.onClear(() => observer.disconnect());
  }

  onClear(cleanup) {
    this.#cleanups.push(cleanup);
  }

  clear() {
    for (const cleanup of this.#cleanups.splice(0)) cleanup();
  }
}
