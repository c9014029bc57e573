// One point's probabilities and weights.
import { byId, element, percent, toPixels } from "./dom.js";

/** @typedef {import("./types.js").Point} Point */

/** @param {Point} point */
function nameOf({ at }) {
  return `Point (${at[0].toFixed(2)}, ${at[1].toFixed(2)})`;
}

/**
 * For the status line, which a screen reader speaks.
 * @param {Point} point
 */
export function describePoint(point) {
  const parts = point.choices.map(({ expert, weight, dropped }) =>
    dropped ? `was dropped by expert ${expert}` : `goes to expert ${expert} with weight ${weight.toFixed(2)}`
  );
  return `${nameOf(point)} ${parts.join(", and ") || "was chosen by no expert"}.`;
}

/**
 * @param {Point | null} point
 * @param {import("./types.js").Scene} scene
 */
export function showTooltip(point, { palette, summary }) {
  const tooltip = byId("tooltip");
  tooltip.hidden = !point;
  if (!point) return;
  const cell = (/** @type {string} */ text) => element("span", "", text);
  const rows = point.probabilities.map((probability, expert) => {
    const choice = point.choices.find((made) => made.expert === expert);
    const bar = element("span", "bar");
    bar.style.setProperty("--colour", palette[expert]);
    bar.style.width = percent(probability, 1);
    const weight = !choice ? "" : choice.dropped ? "dropped" : choice.weight.toFixed(3);
    const cells = [cell(String(expert)), bar, cell(probability.toFixed(3)), cell(weight)];
    return element("div", choice ? "row chosen" : "row", ...cells);
  });
  const heading = element("div", "row", ...["", "", "p", "weight"].map(cell));
  tooltip.replaceChildren(element("b", "", nameOf(point)), heading, ...rows);

  // Away from the point's first expert, so that its line stays in view, unless that would leave the window.
  const GAP = 12;
  const plane = byId("plane").getBoundingClientRect();
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const [x, y] = toPixels(point.at, plane.width);
  const centre = point.choices.length > 0 ? summary.centres[point.choices[0].expert] : [0, 0];
  const left = centre[0] > point.at[0] ? x - GAP - width : x + GAP;
  const rightmost = document.documentElement.clientWidth - plane.left - width;
  const fitsAbove = plane.top + y - GAP - height >= 0;
  const fitsBelow = plane.top + y + GAP + height <= innerHeight;
  const above = fitsAbove && (centre[1] < point.at[1] || !fitsBelow);
  tooltip.style.left = `${Math.max(-plane.left, Math.min(rightmost, left))}px`;
  tooltip.style.top = `${above ? y - GAP - height : y + GAP}px`;
}
