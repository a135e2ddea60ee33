// A view has a `title`, `draw(data, page)`, and perhaps `controls(data, page)`.
import * as compare from "./compare.js";
import * as dumps from "./dumps.js";
import * as graphs from "./graphs.js";
import * as heatmap from "./heatmap.js";
import * as layers from "./layers.js";
import * as probes from "./probes.js";
import * as site from "./site.js";
import * as verdict from "./verdict.js";

export const VIEWS = { verdict, layers, heatmap, site, dumps, graphs, compare, probes };
