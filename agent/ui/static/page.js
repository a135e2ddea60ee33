// What a view knows of the page that it is drawn on.
import { h } from "./dom.js";

/** The parameters that narrow a view, each with its label. */
export const FILTERS = {
  match: "sites",
  site: "site",
  path: "path",
  steps: "steps",
  ranks: "ranks",
  attempts: "attempts",
  index: "index",
};
export const EXTENTS = ["steps", "ranks", "attempts"];
export const CARRIED_FILTERS = ["match", ...EXTENTS];
/** For a link to one finding, which a filter could hide. */
export const UNFILTERED = Object.fromEntries(CARRIED_FILTERS.map((name) => [name, null]));

/** These follow the user from one view to the next. */
const CARRIED = ["run", "other", ...CARRIED_FILTERS, "stat", "tensor"];

export function address(view, params) {
  const all = Object.entries({ run: null, ...params }); // the run comes first
  const given = all.filter(([, value]) => value != null && value !== "");
  return `#/${view}${given.length ? "?" : ""}${new URLSearchParams(given)}`;
}

/** What the address bar says now. It is ahead of what is drawn while an answer is on its way. */
export function located() {
  const [, view, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { view, params: Object.fromEntries(new URLSearchParams(query)) };
}

export class Page {
  #cleanups = [];

  /** A report has no `view`: it shows all views at once, and has no links. */
  constructor(view = null, params = {}, filters = []) {
    this.view = view;
    this.params = params;
    /** The names of the filters that are set, and that narrow this view. */
    this.filters = filters.filter((name) => params[name]);
    /** State that should outlive a redraw with newer data, such as a cursor. */
    this.memory = {};
  }

  /** The filters in words, as "sites h.*, steps 10-20". */
  narrowing(names = this.filters) {
    const set = names.filter((name) => this.params[name]);
    return set.map((name) => `${FILTERS[name]} ${this.params[name]}`).join(", ");
  }

  /** For a heading: the run and the filters that what is below it was drawn from. */
  scope(names = this.filters, run = this.params.run) {
    const words = [run && `run ${run}`, this.narrowing(names)].filter(Boolean).join(", ");
    return words && h("span.hint.scope", ` ${words}`);
  }

  address(view, params = {}) {
    const now = located().params;
    return address(view, { ...Object.fromEntries(CARRIED.map((k) => [k, now[k]])), ...params });
  }

  link(view, params, ...children) {
    if (!this.view) return h("span", children);
    // The click itself may have ended the editing of a field, whose value should be carried too.
    const onclick = (event) => (event.currentTarget.href = this.address(view, params));
    return h("a", { href: this.address(view, params), onclick }, children);
  }

  /** A link to this view with other parameters. */
  variant(params, ...children) {
    return this.link(this.view, { ...this.params, ...params }, children);
  }

  go(view, params) {
    if (this.view) location.hash = this.address(view, params);
  }

  change(params) {
    const now = located();
    if (this.view) location.hash = address(now.view, { ...now.params, ...params });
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
