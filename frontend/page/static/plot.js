// A plot of the last minute. Its axis is the clock, so time without figures shows as a gap.

import { element, setText } from "./dom.js";
import { number } from "./format.js";
import { gapsUntil, pointsOf, WINDOW_MS } from "./series.js";

const [LEFT, TOP, BOTTOM] = [44, 8, 92];
const COLOURS = ["one", "two"];

/** Makes a plot of `lines`, each [label, measure]. `sumUp` gives a measure's figure beside it. */
export function plot(id, title, lines, sumUp) {
  const figures = lines.map((_, line) => element("b", { className: COLOURS[line] }));
  const head = element("div", { className: "row" }, element("h2", {}, title), ...figures);
  const svg = shape("svg", { role: "img", "aria-label": `${title}, over the last minute` });
  const node = element("section", { id, className: "card plot" }, head, svg);
  node.draw = (isLive) => {
    lines.forEach(([label, measure], line) => {
      setText(figures[line], `${label} ${number(isLive ? sumUp(measure) : null)}`);
    });
    const now = Date.now();
    drawLines(svg, lines.map(([, measure]) => pointsOf(measure, now)), now);
  };
  return node;
}

function drawLines(svg, lines, now) {
  const right = Math.max(LEFT, svg.getBoundingClientRect().width - 2);
  const highest = Math.max(10, ...lines.flat(2).map(({ value }) => value ?? 0));
  const unit = 10 ** Math.floor(Math.log10(highest));
  const ceiling = unit * [1, 2, 4, 6, 10].find((step) => step * unit >= highest);
  const x = (time) => right - Math.min(1, (now - time) / WINDOW_MS) * (right - LEFT);
  const y = (value) => BOTTOM - (value / ceiling) * (BOTTOM - TOP);
  const pathOf = (run) =>
    run.map(({ time, value }, index) => {
      if (value === null) return "";
      return `${run[index - 1]?.value == null ? "M" : "L"}${x(time)},${y(value)}h0`;
    });
  svg.replaceChildren(
    ...gapsUntil(now).map(([from, to]) => {
      const size = { width: Math.max(0, x(to) - x(from)), height: BOTTOM - TOP };
      return shape("rect", { class: "gap", x: x(from), y: TOP, ...size });
    }),
    ...[0, ceiling / 2, ceiling].flatMap((value) => [
      shape("line", { x1: LEFT, x2: right, y1: y(value), y2: y(value) }),
      shape("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, number(value)),
    ]),
    shape("text", { x: LEFT, y: BOTTOM + 16 }, "a minute ago"),
    shape("text", { x: right, y: BOTTOM + 16, "text-anchor": "end" }, "now"),
    ...lines.map((runs, line) =>
      shape("path", { class: COLOURS[line], d: runs.flatMap(pathOf).join("") }),
    ),
  );
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
