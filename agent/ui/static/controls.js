// Form fields, each of which edits one parameter of the view's URL, and what filters leave out.
import { empty, h } from "./dom.js";
import { CARRIED_FILTERS, FILTERS } from "./page.js";

/** `options` are a list of values, or of [value, label]. With no choice, there is no field. */
export function select(page, label, name, options, chosen = page.params[name]) {
  const entries = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  if (chosen && !entries.some(([value]) => value === chosen)) entries.push([chosen, chosen]);
  if (entries.length < 2) return null;
  const onchange = (event) => page.change({ [name]: event.target.value });
  const choices = entries.map(([value, text]) =>
    h("option", { value, selected: value === chosen }, text),
  );
  return field(label, name, h("select", { name, onchange, "aria-label": label }, choices));
}

export function input(page, label, name, placeholder, size = 9) {
  const onchange = (event) => page.change({ [name]: event.target.value.trim() });
  const attributes = { name, placeholder, size, value: page.params[name], spellcheck: "false" };
  return field(label, name, h("input", { ...attributes, onchange }));
}

function field(label, name, element) {
  return h("label", { "data-key": name }, h("span", label), element);
}

export function pattern(page, { example }) {
  return input(page, "Sites", "match", example ? `all, or ${example}` : "all", 30);
}

export function extents(page, restarted = false) {
  return [
    input(page, "Steps", "steps", "all, or 10-50", 12),
    input(page, "Ranks", "ranks", "all, or 0,2-3", 12),
    (restarted || page.params.attempts) && input(page, "Attempts", "attempts", "all"),
  ];
}

/** A button for each filter that is set, whether or not the view has a field for it. */
export function filterButtons(page) {
  const names = new Set([...page.filters, ...CARRIED_FILTERS.filter((name) => page.params[name])]);
  const button = (name) =>
    h(
      "button",
      { type: "button", name, onclick: () => page.change({ [name]: null }) },
      `Clear ${FILTERS[name]} `,
      h("code", page.params[name]),
      !page.filters.includes(name) && h("span.hint", " (not used in this view)"),
    );
  return [...names].map(button);
}

/** What a view shows when the run has data and the filters leave none of it. */
export function nothingMatches(page, { nearest = [] } = {}, names = page.filters) {
  const offers = nearest.map((match, n) => [
    n > 0 && ", ",
    page.variant({ match }, h("code", match)),
  ]);
  return empty("Nothing matches this filter", [
    `The run has nothing for ${page.narrowing(names)}. Widen or clear it above.`,
    offers.length > 0 && [" The nearest that matches: ", offers],
  ]);
}
