// Small helpers for elements, canvases and numbers.

export const INK = "#1a1a1a";

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * @param {string} tag
 * @param {string} className
 * @param {...(Node | string)} children
 */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

/**
 * Clears a canvas, and makes a unit one CSS pixel however dense the screen is.
 * @param {string} id
 */
export function blankCanvas(id) {
  const canvas = /** @type {HTMLCanvasElement} */ (byId(id));
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  pen.scale(devicePixelRatio, devicePixelRatio);
  return { pen, width, height };
}

/**
 * @param {CanvasRenderingContext2D} pen
 * @param {number[][]} pixels
 */
export function strokeLine(pen, pixels) {
  pen.beginPath();
  for (const [x, y] of pixels) pen.lineTo(x, y);
  pen.stroke();
}

/**
 * @param {import("./types.js").Place} place
 * @param {number} side
 */
export function toPixels([x, y], side) {
  return [((1 + x) * side) / 2, ((1 - y) * side) / 2];
}

/**
 * @param {number} share
 * @param {number} digits
 */
export function percent(share, digits = 0) {
  return `${(100 * share).toFixed(digits)}%`;
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}
