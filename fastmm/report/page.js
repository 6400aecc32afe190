"use strict";
// Draws the page from its JSON. Strings become text nodes, and never markup.

const data = JSON.parse(document.getElementById("data").textContent);
const HEADLINES = {
  "reward": "Reward",
  "eval_reward": "Held-out reward",
  "loss": "Loss",
  "eval_loss": "Held-out loss",
  "rewards/accuracies": "Chosen preferred",
  "eval_rewards/accuracies": "Held-out chosen preferred",
  "rewards/margins": "Margin",
  "mean_token_accuracy": "Token accuracy",
  "frac_reward_zero_std": "Zero variance",
  "completions/mean_length": "Completion length",
  "entropy": "Entropy",
  "kl": "KL",
};
const PHASES = {
  media: "#94a3b8", encode: "#4c6ef5", rollout: "#15aabf", reward: "#40c057", reference: "#fab005", policy: "#e8590c",
};

function element(tag, attributes, ...children) {
  const isSvg = ["svg", "path", "line"].includes(tag);
  const made = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

const figure = (value) => (value === null ? "–" : String(Number(value.toPrecision(Math.abs(value) < 1000 ? 3 : 6))));
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const soft = (text) => element("span", { class: "soft" }, text);
const nearest = (steps, step) =>
  steps.reduce((best, own, index) => (Math.abs(own - step) < Math.abs(steps[best] - step) ? index : best), 0);

function chart(title, points) {
  const steps = points.map(([step]) => step);
  const values = points.map(([, value]) => value);
  const reach = Math.floor(points.length / 20);
  const smooth = values.map((_, index) => mean(values.slice(Math.max(0, index - reach), index + reach + 1)));
  const low = values.reduce((a, b) => Math.min(a, b));
  const high = values.reduce((a, b) => Math.max(a, b));
  const span = steps.at(-1) - steps[0] || 1;
  const x = (step) => (100 * (step - steps[0])) / span;
  const y = (value) => (high > low ? 96 - (92 * (value - low)) / (high - low) : 50);
  const path = (kind, heights) =>
    element("path", { class: kind, d: `M${heights.map((value, index) => `${x(steps[index])} ${y(value)}`).join("L")}h0` });

  const cursor = element("line", { y1: 0, y2: 100, visibility: "hidden" });
  const box = { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title };
  const plot = element("svg", box, path("raw", values), path("smooth", smooth), cursor);
  const readout = element("p", { class: "value" });
  const indexAt = (event) => {
    const { left, width } = plot.getBoundingClientRect();
    return nearest(steps, steps[0] + (span * (event.clientX - left)) / width);
  };
  plot.onpointerleave = () => {
    cursor.setAttribute("visibility", "hidden");
    readout.replaceChildren(figure(smooth.at(-1)), soft(`from ${figure(smooth[0])}`));
  };
  plot.onpointermove = (event) => {
    const index = indexAt(event);
    for (const name of ["x1", "x2"]) cursor.setAttribute(name, x(steps[index]));
    cursor.setAttribute("visibility", "visible");
    readout.replaceChildren(figure(values[index]), soft(`at step ${steps[index]}`));
  };
  plot.onclick = (event) => showSheet(nearest(data.sheets.map((sheet) => sheet.step), steps[indexAt(event)]));
  plot.onpointerleave();
  const range = element("p", { class: "range soft" }, element("span", {}, `steps ${steps[0]}–${steps.at(-1)}`),
    element("span", {}, `${figure(low)} to ${figure(high)}`));
  return element("div", { class: "card chart" }, element("h3", {}, title), readout, plot, range);
}

function curves() {
  const names = Object.keys(data.curves).filter((name) => !["step", "epoch"].includes(name));
  const byFunction = names.filter((name) => /^rewards\/.*\/mean$/.test(name));
  // A policy gradient's loss says nothing about progress.
  const isTelling = (name) => names.includes(name) && !(name.endsWith("loss") && names.includes("reward"));
  const first = [...Object.keys(HEADLINES).filter(isTelling), ...(byFunction.length > 1 ? byFunction : [])];
  const charts = (shown) =>
    element("div", { class: "charts" }, shown.map((name) => chart(HEADLINES[name] ?? name, data.curves[name])));
  const others = names.filter((name) => !first.includes(name));
  const more = element("details", {}, element("summary", {}, `${others.length} more curves`));
  more.addEventListener("toggle", () => more.append(charts(others)), { once: true });
  return [charts(first), others.length > 0 && more];
}

function phases() {
  const spent = Object.keys(PHASES)
    .map((name) => [name, mean((data.curves[`seconds/${name}`] ?? [[0, 0]]).map(([, value]) => value))])
    .filter(([, seconds]) => seconds > 0);
  if (!spent.length) return [];
  const total = spent.reduce((sum, [, seconds]) => sum + seconds, 0);
  const bars = spent.map(([name, seconds]) => element("div", { style: `flex: ${seconds / total}; background: ${PHASES[name]}` }));
  const legend = spent.map(([name, seconds]) =>
    element("span", {}, element("i", { style: `background: ${PHASES[name]}` }), `${name} `, soft(`${seconds.toFixed(2)} s`)));
  return [
    element("h2", {}, "Where the seconds went ", soft(`${figure(total)} s a step`)),
    element("div", { class: "card" }, element("div", { class: "phases" }, bars), element("div", { class: "legend" }, legend)),
  ];
}

function diagnosis() {
  const notices = data.diagnosis.map((message) => element("p", { class: "card notice" }, message));
  return notices.length ? [element("h2", {}, "Diagnosis"), ...notices] : [];
}

function table(header, lines) {
  const head = element("tr", {}, header.map((name) => element("th", {}, name)));
  const body = lines.map((cells) => element("tr", {}, cells.map((cell) => element("td", {}, cell))));
  return element("div", { class: "scroll" }, element("table", {}, head, body));
}

// Equal completions with equal rewards share a line, and the best come first.
function completions(group) {
  const names = Object.keys(group.rewards);
  const lines = new Map();
  group.completions.forEach((text, index) => {
    const rewards = names.map((name) => group.rewards[name][index]);
    const line = { text, rewards, advantage: group.advantages[index], isCut: group.finish_reasons[index] === "length" };
    const key = JSON.stringify(line);
    lines.set(key, { ...line, count: (lines.get(key)?.count ?? 0) + 1 });
  });
  const rank = (line) => line.advantage ?? mean(line.rewards);
  const cells = ({ text, rewards, advantage, isCut, count }) => [
    element("div", { class: "text" }, text || soft("(empty)"), isCut && soft(" …"), count > 1 && soft(`  ×${count}`)),
    ...rewards.map(figure),
    ...(advantage === undefined ? [] : [
      element("b", { class: advantage > 0 ? "good" : advantage < 0 ? "bad" : "soft" }, `${advantage > 0 ? "+" : ""}${advantage.toFixed(2)}`),
    ]),
  ];
  const header = ["Completion", ...names, ...(group.advantages.length ? ["Advantage"] : [])];
  return table(header, [...lines.values()].sort((a, b) => rank(b) - rank(a)).map(cells));
}

function medium({ kind, name, thumbnail }) {
  const picture = thumbnail !== null && element("img", { src: `data:image/webp;base64,${data.pictures[thumbnail]}`, alt: kind });
  const caption = picture ? !name.endsWith(" in memory)") && name.split(/[\\/]/).at(-1) : `${kind}: ${name}`;
  return element("figure", { title: name }, picture, element("figcaption", { class: "soft" }, caption));
}

function groupCard(group) {
  const row = element("div", {},
    group.row !== null && element("h3", {}, `Row ${group.row}`),
    element("div", { class: "media" }, group.media.map(medium)),
    element("p", { class: "text" }, group.prompt),
    group.reference !== null && element("p", { class: "text reference" }, soft("Reference "), group.reference));
  return element("article", { class: "card group" }, row, completions(group));
}

const slider = element("input", { type: "range", min: 0, max: data.sheets.length - 1, "aria-label": "Which completions" });
const label = element("b", {});
const cards = element("div", {});

const teaches = (group) => group.advantages.some(Boolean);

// The groups that moved the model come first.
function showSheet(index) {
  const sheet = data.sheets[index];
  if (!sheet) return;
  slider.value = index;
  label.textContent = sheet.label;
  cards.replaceChildren(...[...sheet.groups].sort((a, b) => teaches(b) - teaches(a)).map(groupCard));
}

function sheets() {
  const heading = element("h2", {}, "Completions");
  if (!data.sheets.length) return [heading, soft("None were logged. Set log_completions=True to see them here.")];
  if (data.leftOut) heading.append(" ", soft(`${data.leftOut} of ${data.leftOut + data.sheets.length} pages are left out, to keep this file small`));
  slider.oninput = () => showSheet(Number(slider.value));
  const button = (sign, name, change) =>
    Object.assign(element("button", { "aria-label": name }, sign), { onclick: () => showSheet(Number(slider.value) + change) });
  const latest = data.sheets.findLastIndex((sheet) => sheet.groups.some(teaches));
  showSheet(data.table ? 0 : latest < 0 ? data.sheets.length - 1 : latest);
  return [heading, element("nav", {}, label, slider, button("‹", "Previous", -1), button("›", "Next", 1)), cards];
}

document.title = `${data.title} · fastmm`;
const parts = data.table
  ? [element("div", { class: "card summary" }, table(data.table[0], data.table.slice(1)))]
  : [...curves(), ...diagnosis(), ...phases()];
const header = [element("h1", {}, data.title), element("p", { class: "soft" }, data.model)];
document.querySelector("main").replaceChildren(...[...header, ...parts, ...sheets()].filter(Boolean));
