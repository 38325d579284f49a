// A table that is updated in place, so that its text can be selected while its figures change.

import { element, setChildren, setText } from "./dom.js";

/**
 * Adds a table to a section, and returns the function that shows rows in it.
 *
 * `columns` maps each heading to a function of a row, which gives the cell as text or as
 * {text, note, tone, fill}. A tone makes the text a badge, and a fill from 0 to 1 adds a gauge.
 */
export function table(section, columns, whenEmpty) {
  const headings = Object.keys(columns).map((name) => element("th", { scope: "col" }, name));
  const body = element("tbody");
  const whole = element("table", {}, element("thead", {}, element("tr", {}, ...headings)), body);
  const scroller = element("div", { className: "scrolls", tabIndex: 0, role: "group" }, whole);
  scroller.ariaLabel = whole.ariaLabel = section.querySelector("h2").textContent;
  const empty = element("p", { className: "faint" }, whenEmpty);
  section.append(scroller, empty);
  const cellsOf = Object.values(columns);
  const make = () => element("tr", {}, ...cellsOf.map((_, column) => newCell(column)));
  const update = ({ cells }, row) => cellsOf.forEach((of, column) => fill(cells[column], of(row)));
  return (rows) => {
    [scroller.hidden, empty.hidden] = [!rows.length, rows.length > 0];
    setChildren(body, rows, (row) => row.name, make, update);
  };
}

function newCell(column) {
  const parts = [element("span"), element("progress", { ariaHidden: "true" }), element("small")];
  return column ? element("td", {}, ...parts) : element("th", { scope: "row" }, ...parts);
}

function fill({ children: [main, gauge, small] }, given) {
  const { text, note, tone, fill } = typeof given === "string" ? { text: given } : given;
  setText(main, text);
  setText(small, note || "");
  main.className = tone === undefined ? "" : `badge ${tone}`;
  gauge.hidden = fill === undefined;
  gauge.value = Number.isFinite(fill) ? fill : 0;
}
