"use strict";
// Every piece of a run's text enters the page as a text node, never as markup.
const { runs, comparison } = JSON.parse(document.getElementById("data").textContent);
const main = document.querySelector("main");
const COLOURS = ["#2f6fde", "#e0662b", "#1f9d6b", "#b04fc4", "#c9a400", "#16a3b8", "#d6456b", "#7a8699"];
const colour = (run) => COLOURS[runs.indexOf(run) % COLOURS.length];
const redraws = [];

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) node.append(child);
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const note = (text) => html("p", { class: "note" }, text);
const label = (run) => html("span", {}, html("span", { class: "swatch", style: `background:${colour(run)}` }), run.name);
const short = (n) => (Math.abs(n) >= 1e4 ? `${+(n / 1e3).toPrecision(3)}k` : `${+n.toPrecision(4)}`);

function section(id, title, explanation, ...content) {
  main.append(html("section", { id }, html("h2", {}, title), note(explanation), ...content));
}

function table(rows, marked = () => false) {
  const lines = rows.map((row, index) =>
    html("tr", index && marked(row) ? { class: "differs" } : {}, row.map((cell) => html(index ? "td" : "th", {}, cell))));
  return html("div", { class: "scroll" }, html("table", {}, lines));
}

function chooser(name, options, onChange) {
  const select = html("select", { "aria-label": name }, options.map((text) => html("option", {}, text)));
  select.onchange = () => onChange(select.selectedIndex);
  select.hidden = options.length < 2;
  onChange(0);
  return select;
}

function ticks(low, high, count) {
  const rough = (high - low) / count, power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const values = [];
  for (let index = Math.ceil(low / step); index * step <= high; index++) values.push(index * step);
  return values;
}

// Drawn at the size it has on screen, so that labels stay legible on a phone.
function chart(lines, height, baselines = [], fromZero = true) {
  const image = svg("svg", { height, role: "img" });
  const points = lines.flatMap((line) => line.points);
  if (!points.length) return note("Nothing logged.");
  const values = [...points.map(([, y]) => y), ...baselines.map(([, y]) => y)];
  const ceiling = baselines.length ? 1.5 * Math.max(...baselines.map(([, y]) => y)) : Infinity;
  const high = Math.min(ceiling, Math.max(...values)) * 1.05 || 1;
  const low = fromZero ? 0 : Math.min(...values) * 0.95;
  const last = Math.max(1, ...points.map(([x]) => x));
  redraws.push(() => {
    const width = image.clientWidth, left = 44, right = width - 16, bottom = height - 22;
    const X = (x) => left + (x / last) * (right - left);
    const Y = (y) => bottom - ((Math.min(y, high) - low) / (high - low)) * (bottom - 8);
    const across = (y, kind) => svg("line", { x1: left, x2: right, y1: Y(y), y2: Y(y), class: kind });
    const text = (x, y, anchor, words) => svg("text", { x, y, "text-anchor": anchor }, words);
    image.replaceChildren();
    for (const y of ticks(low, high, 5)) image.append(across(y, "rule"), text(left - 5, Y(y) + 4, "end", short(y)));
    for (const x of ticks(0, last, width / 80)) image.append(text(X(x), height - 6, "middle", short(x)));
    for (const [name, y] of baselines) image.append(across(y, "baseline"), text(right, Y(y) - 4, "end", `${name} ${y.toFixed(2)}`));
    for (const { run, points, faint } of lines) {
      const path = points.map(([x, y]) => `${X(x)},${Y(y)}`).join(" ");
      image.append(svg("polyline", { points: path, fill: "none", stroke: colour(run), "stroke-width": faint ? 1 : 2, opacity: faint ? 0.5 : 1 }));
      for (const [x, y] of points.length <= 30 && !faint ? points : [])
        image.append(svg("circle", { cx: X(x), cy: Y(y), r: 3, fill: colour(run) }, svg("title", {}, `${run.name}, step ${x}: ${short(y)}`)));
    }
  });
  return image;
}
const curves = (key, faint = false) => runs.map((run) => ({ run, points: run.curves[key], faint }));

function overview() {
  document.title = runs.length > 1 ? `${runs.length} runs` : runs[0].name;
  const rows = runs.map((run) => [label(run), run.best?.toFixed(4) ?? "-", `${run.steps}`, run.seconds.toFixed(0)]);
  main.append(html("h1", {}, document.title), table([["run", "best val loss", "steps", "seconds"], ...rows]));
  for (const run of runs) if (run.note) main.append(note(`${run.name}: ${run.note}`));
  if (comparison)
    section("comparison", "Comparison", "Mean and standard deviation over seeds. The rest of this page shows each arm's first seed.",
      table(comparison.table), html("ul", {}, comparison.verdicts.map((text) => html("li", {}, text))));
}

function losses() {
  const baselines = new Map(runs.flatMap((run) => Object.entries(run.baselines)).map((entry) => [`${entry}`, entry]));
  section("loss", "Loss", "By step. Bold: validation. Faint: training. Dashed: what guessing evenly, or counting single tokens or pairs, would score.",
    chart([...curves("train_loss", true), ...curves("val_loss")], 340, [...baselines.values()], false));
}

function samples() {
  const sampled = runs.filter((run) => run.samples.length);
  const steps = [...new Set(sampled.flatMap((run) => run.samples.map(([step]) => step)))].sort((a, b) => a - b);
  if (!steps.length) return;
  const slider = html("input", { type: "range", min: 0, max: steps.length - 1, value: steps.length - 1, "aria-label": "step" });
  const panels = html("div", { class: "grid" });
  slider.oninput = () => panels.replaceChildren(...sampled.map((run) => {
    const [step, text] = run.samples.findLast(([at]) => at <= steps[slider.value]) ?? run.samples[0];
    return html("div", {}, html("h3", {}, label(run), `, step ${step}`), html("pre", {}, text));
  }));
  slider.oninput();
  section("samples", "Samples", "Drag through training.", slider, panels);
}

function health() {
  const panels = [["learning_rate", "Learning rate"], ["chars_per_second", "Characters per second"], ["dead_units", "Dead units, %"]];
  section("training", "Training", "By step. A feed-forward unit is dead if it never fires on the validation sample.",
    html("div", { class: "grid" }, panels.map(([key, title]) => html("div", {}, html("h3", {}, title), chart(curves(key), 170)))));
}

// A section that shows one run at a time.
function perRun(key, title, explanation, draw) {
  const having = runs.filter((run) => run[key]), body = html("div");
  if (!having.length) return;
  const choice = chooser("run", having.map((run) => run.name), (index) => body.replaceChildren(...draw(having[index][key])));
  section(key, title, explanation, choice, body);
}

const surprise = (passage) => [html("pre", {}, passage.map(([text, loss]) => loss === null ? text :
  html("span", { title: `${loss} nats`, style: `background:rgb(235 70 50 / ${Math.min(0.75, loss / 9)})` }, text)))];

const copying = ({ share, rule, pieces }) => [
  html("p", {}, html("strong", {}, `${(100 * share).toFixed(1)}% copied`), `, counting ${rule}.`),
  html("pre", {}, pieces.map(([text, copied]) => (copied ? html("span", { class: "copied" }, text) : text))),
];

function attention(layers) {
  const picture = html("div"), cell = 13, margin = 28;
  const visible = (token) => token.trim() || (token.includes("\n") ? "↵" : token ? "␣" : "·");
  let layer = 0, head = 0;
  function draw() {
    const { queries, keys, heads } = layers[layer];
    const image = svg("svg", { viewBox: `0 0 ${margin + cell * Math.max(keys.length, 24)} ${margin + cell * queries.length}`, role: "img" });
    keys.forEach((token, k) => image.append(svg("text", { x: margin + cell * (k + 0.5), y: margin - 5, "text-anchor": "middle" }, visible(token))));
    queries.forEach((token, q) => {
      image.append(svg("text", { x: margin - 4, y: margin + cell * (q + 0.8), "text-anchor": "end" }, visible(token)));
      heads[head][q].forEach((share, k) => share && image.append(
        svg("rect", { x: margin + cell * k, y: margin + cell * q, width: cell - 1, height: cell - 1, fill: COLOURS[0], opacity: Math.sqrt(share / 100) },
          svg("title", {}, `${share}%`))));
    });
    picture.replaceChildren(image);
  }
  return [
    chooser("layer", layers.map((map) => map.layer), (index) => { layer = index; draw(); }),
    chooser("head", layers[0].heads.map((_, index) => `head ${index}`), (index) => { head = index; draw(); }),
    picture,
  ];
}

function settings() {
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))];
  const rows = names.map((name) => [name, ...runs.map((run) => `${run.settings[name] ?? ""}`)]);
  const differs = ([, ...values]) => new Set(values).size > 1, heading = () => ["setting", ...runs.map(label)];
  const differing = rows.filter(differs);
  section("settings", "Settings", runs.length > 1 ? "Those that differ between the runs are marked." : "As in the run's config.toml.",
    differing.length ? table([heading(), ...differing], differs) : "",
    html("details", {}, html("summary", {}, "All settings"), table([heading(), ...rows], differs)));
}

overview();
losses();
samples();
health();
perRun("surprise", "Surprise", "Validation text. The redder a character, the less the best checkpoint expected it.", surprise);
perRun("attention", "Attention", "Each row shows where one position looks, among the positions along the top.", attention);
perRun("copying", "Copying", "A fresh sample, with what it shares with the training text marked.", copying);
settings();
const redraw = () => redraws.forEach((draw) => draw());
addEventListener("resize", redraw);
redraw();
