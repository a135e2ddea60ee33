// Shows the view that the URL names, and draws it again when its run has grown.
import { reset } from "./controls.js";
import { empty, fill, h } from "./dom.js";
import { Page, address } from "./page.js";
import { VIEWS } from "./views/index.js";

const POLL_MILLISECONDS = 1000;
/** After a slow answer, wait so many times as long: the cores belong to the training. */
const REST = 4;

const part = Object.fromEntries([...document.querySelectorAll("[id]")].map((e) => [e.id, e]));
const main = document.querySelector("main");
let page, timer, requests, shown, dragging;

async function get(name, params) {
  const response = await fetch(`api/${name}?${new URLSearchParams(params)}`, {
    signal: requests.signal,
  });
  return response.json();
}

function navigate() {
  const [, name, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  const view = Object.hasOwn(VIEWS, name) ? name : "verdict";
  if (view !== page?.view) scrollTo(0, 0);
  const previous = page;
  page = new Page(view, Object.fromEntries(new URLSearchParams(query)));
  page.onClear(() => previous?.clear());
  shown = {};
  keepingFocus(document.querySelector("nav"), (nav) => {
    const tab = ([name, { title }]) =>
      h("a", { href: page.address(name), "aria-current": name === view && "page" }, title);
    fill(nav, Object.entries(VIEWS).map(tab));
  });
  main.ariaBusy = true;
  poll();
}

async function poll() {
  clearTimeout(timer);
  requests?.abort();
  const own = (requests = new AbortController());
  const began = performance.now();
  try {
    if (!shown.data || (part.live.checked && !document.hidden)) await update();
    part.offline.hidden = true;
  } catch (error) {
    if (own.signal.aborted) return;
    console.warn(error);
    fill(
      part.offline,
      "No answer. If ",
      h("code", "debug-agent ui"),
      " has ended, start it again.",
    );
    part.offline.hidden = false;
  }
  timer = setTimeout(poll, Math.max(POLL_MILLISECONDS, REST * (performance.now() - began)));
}

async function update() {
  const pulse = await get("pulse", { other: shown.data?.other ?? "", ...page.params });
  if (pulse.error) return show(pulse);
  listRuns(pulse);
  document.title = [VIEWS[page.view].title, pulse.run, "debug-agent"].filter(Boolean).join(" · ");
  if (!pulse.run) return show({ waiting: pulse.store });
  const version = JSON.stringify([pulse.version, pulse.runs.length]);
  if (version === shown.version && !VIEWS[page.view].outsideTheStore) return;
  const data = await get(page.view, { ...page.params, run: pulse.run });
  if (shown.data && (dragging || !getSelection().isCollapsed)) return;
  shown.version = data.error ? null : version;
  show(data);
}

function show(data) {
  const text = JSON.stringify(data);
  if (text === shown.text) return;
  const first = !shown.data;
  Object.assign(shown, { data, text });
  const view = VIEWS[page.view];
  const usable = !data.error && !data.waiting;
  // Fields stay while they are in use, and after a mistake, so that it can be corrected.
  if (data.error && part.controls.dataset.view === page.view) {
    part.controls.querySelector("button")?.remove();
    part.controls.append(reset(page) || "");
  } else if (first || !part.controls.contains(document.activeElement)) {
    keepingFocus(part.controls, (e) => fill(e, usable && view.controls?.(data, page), reset(page)));
    part.controls.dataset.view = usable ? page.view : "";
  }
  draw();
  main.ariaBusy = false;
}

function draw() {
  if (!shown.data) return;
  page.clear();
  keepingFocus(part.view, (element) => fill(element, content(shown.data)));
}

function content(data) {
  if (data.error) return h("section.card.problem", { role: "alert" }, data.error);
  if (!data.waiting) return VIEWS[page.view].draw(data, page);
  return empty(
    "No run yet",
    [
      "Nothing has been written to ",
      h("code", data.waiting),
      ". A run appears here once it starts:",
    ],
    "debug-agent run --config probes.toml -- python train.py",
  );
}

function listRuns({ runs }) {
  const names = JSON.stringify([runs.toSorted(), runs[0]]);
  if (names !== part.run.dataset.names && (document.activeElement !== part.run || !shown.data)) {
    const latest = h("option", { value: "" }, runs.length ? `latest (${runs[0]})` : "none");
    fill(
      part.run,
      latest,
      runs.map((name) => h("option", { value: name }, name)),
    );
    part.run.dataset.names = names;
  }
  part.run.value = page.params.run ?? "";
}

/** Lets `replace` rebuild an element without dropping a keyboard user at the top of the page. */
function keepingFocus(element, replace) {
  const stops = () => [
    ...element.querySelectorAll("a, button, input, select, summary, [tabindex]"),
  ];
  const identity = (stop) => stop.ariaLabel ?? (stop.name || stop.textContent);
  const focused = document.activeElement;
  const alike = () => stops().filter((stop) => identity(stop) === identity(focused));
  const index = element.contains(focused) ? alike().indexOf(focused) : -1;
  replace(element);
  if (index >= 0) (alike()[index] ?? stops()[0])?.focus({ preventScroll: true });
}

function applyTheme() {
  document.documentElement.style.colorScheme = part.theme.value;
  localStorage.setItem("theme", part.theme.value);
  if (page) draw();
}

part.theme.value = localStorage.getItem("theme") ?? "";
part.theme.addEventListener("change", applyTheme);
part.run.addEventListener(
  "change",
  () => (location.hash = address(page.view, { run: part.run.value })),
);
part.live.addEventListener("change", poll);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
part.view.addEventListener("pointerdown", (event) => (dragging = event.button === 0));
for (const name of ["pointerup", "pointercancel"]) addEventListener(name, () => (dragging = false));
addEventListener("hashchange", navigate);
applyTheme();
navigate();
