// Draws a report: several views, one below the other, from data that is in the file.
import { fill, h } from "./dom.js";
import { Page } from "./page.js";
import { VIEWS } from "./views/index.js";

const sections = JSON.parse(document.getElementById("sections").textContent);
const page = new Page();

function draw() {
  page.clear();
  const drawn = sections.map(({ view, data, error }) =>
    error ? h("section.card.problem", error) : VIEWS[view].draw(data, page),
  );
  fill(document.querySelector("main"), drawn);
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
draw();
