// Form fields, each of which edits one parameter of the view's URL.
import { h } from "./dom.js";

/** `options` are a list of values, or of [value, label]. With only one, there is no field. */
export function select(page, label, name, options, chosen = page.params[name]) {
  if (options.length < 2) return null;
  const onchange = (event) => page.change({ [name]: event.target.value });
  const entries = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  const choices = entries.map(([value, text]) =>
    h("option", { value, selected: value === chosen }, text),
  );
  return h(
    "label",
    h("span", label),
    h("select", { name, onchange, "aria-label": label }, choices),
  );
}

export function input(page, label, name, placeholder, size = 9) {
  const onchange = (event) => page.change({ [name]: event.target.value.trim() });
  const attributes = { name, placeholder, size, value: page.params[name], spellcheck: "false" };
  return h("label", h("span", label), h("input", { ...attributes, onchange }));
}

export function pattern(page) {
  return input(page, "Sites", "match", "all, or h.*.mlp", 22);
}

export function extents(page, restarted = false) {
  return [
    input(page, "Steps", "steps", "all, or 10-50", 12),
    input(page, "Ranks", "ranks", "all, or 0,2-3", 12),
    (restarted || page.params.attempts) && input(page, "Attempts", "attempts", "all"),
  ];
}

/** Shown while the view is narrowed, be it by a field or by dragging over a chart. */
export function reset(page) {
  const names = ["steps", "ranks", "attempts", "match", "index"].filter(
    (name) => page.params[name],
  );
  const onclick = () => page.change(Object.fromEntries(names.map((name) => [name, null])));
  return names.length > 0 && h("button", { type: "button", onclick }, `Clear ${names.join(", ")}`);
}
