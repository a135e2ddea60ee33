// Builds elements. A string always becomes a text node, never markup.

/** `h("td.number", {title: "..."}, ...children)`. Children may be nested lists, null or false. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(element.style, value);
    else if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export function card(title, ...children) {
  return h("section.card", title && h("h2", title), children);
}

export function hint(...children) {
  return h("p.hint", children);
}

/** What a view shows when it has no data: what is missing, and what to do about it. */
export function empty(title, advice, snippet) {
  return h("section.card.empty", h("h2", title), h("p", advice), snippet && h("pre", snippet));
}

/** A column whose title starts with "#" holds numbers. */
export function table(columns, rows) {
  const kind = (index) => (columns[index].startsWith("#") ? ".number" : "");
  const head = columns.map((title, i) =>
    h(`th${kind(i)}`, { scope: "col" }, title.replace("#", "")),
  );
  const body = rows.map((row) =>
    h(
      "tr",
      row.map((cell, i) => h(`td${kind(i)}`, cell)),
    ),
  );
  return h("div.scrolls", h("table.rows", h("thead", h("tr", head)), h("tbody", body)));
}

/** Labelled values in a row; those without a value are left out. */
export function facts(values) {
  const known = Object.entries(values).filter(([, value]) => value || value === 0);
  return h(
    "dl.facts",
    known.map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );
}
