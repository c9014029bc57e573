// The pointer and the keyboard on the plane and its centres.
import { byId, element, percent, toPixels } from "./dom.js";

/** @typedef {import("./types.js").Place} Place */

/** @type {Record<string, Place | undefined>} */
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };
const canvas = byId("canvas");

/**
 * Three decimals are finer than a pixel, and keep the address short.
 * @param {number} x
 * @param {number} y
 * @returns {Place}
 */
function inPlane(x, y) {
  const fit = (/** @type {number} */ value) => Math.round(1000 * Math.max(-1, Math.min(1, value))) / 1000;
  return [fit(x), fit(y)];
}

/** @param {{clientX: number, clientY: number}} pointer */
function placeOf({ clientX, clientY }) {
  const box = canvas.getBoundingClientRect();
  return inPlane((2 * (clientX - box.left)) / box.width - 1, 1 - (2 * (clientY - box.top)) / box.height);
}

/**
 * Where an arrow key takes a place, or null for any other key.
 * @param {Place} from
 * @param {KeyboardEvent} event
 */
function nudged([x, y], event) {
  const arrow = ARROWS[event.key];
  if (!arrow || event.altKey || event.ctrlKey || event.metaKey) return null;
  event.preventDefault();
  const stride = event.shiftKey ? 0.01 : 0.05;
  return inPlane(x + stride * arrow[0], y + stride * arrow[1]);
}

/**
 * @param {object} actions
 * @param {(at: Place, byTouch: boolean) => void} actions.add
 * @param {(at: Place | null, cursor: Place | null) => void} actions.point `cursor` is the keyboard's
 * @param {(direction: number) => Place | null} actions.visit gives the place of the next or previous point
 */
export function listenToPlane({ add, point, visit }) {
  /** @type {Place} */
  let cursor = [0, 0];
  let byTouch = false;
  canvas.addEventListener("pointerdown", (event) => (byTouch = event.pointerType === "touch"));
  canvas.addEventListener("click", (event) => add(placeOf(event), byTouch));
  canvas.addEventListener("pointermove", (event) => point(placeOf(event), null));
  canvas.addEventListener("pointerleave", (event) => {
    if (event.pointerType !== "touch") point(null, null);
  });
  canvas.addEventListener("focus", () => {
    if (canvas.matches(":focus-visible")) point(cursor, cursor);
  });
  canvas.addEventListener("blur", () => point(null, null));
  canvas.addEventListener("keydown", (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const moved = nudged(cursor, event);
    const key = event.key.toLowerCase();
    if (moved) {
      cursor = moved;
      point(cursor, cursor);
    } else if (key === "enter" || key === " ") {
      event.preventDefault();
      point(null, cursor);
      add(inPlane(...cursor), false);
    } else if (key === "n" || key === "p") {
      cursor = visit(key === "n" ? 1 : -1) || cursor;
    } else if (key === "escape") {
      point(null, cursor);
    }
  });
}

/** The centres are buttons above the canvas, so that they take the focus and a finger can still scroll. */
export class Centres {
  /** @param {(expert: number, at: Place, held: boolean) => void} move */
  constructor(move) {
    this.move = move;
    /** @type {Place[]} */
    this.places = [];
    /** @type {HTMLElement[]} */
    this.buttons = [];
  }

  /**
   * @param {Place[]} places
   * @param {string[]} palette
   */
  show(places, palette) {
    if (places.length !== this.buttons.length) {
      this.buttons = palette.map((colour, expert) => this.makeButton(expert, colour));
      byId("centres").replaceChildren(...this.buttons);
    }
    places.forEach((at, expert) => this.put(expert, at));
  }

  /**
   * @param {number} expert
   * @param {Place} at
   */
  put(expert, at) {
    const [left, top] = toPixels(at, 1);
    Object.assign(this.buttons[expert].style, { left: percent(left, 2), top: percent(top, 2) });
    this.places[expert] = at;
  }

  /**
   * @param {number} expert
   * @param {string} colour
   */
  makeButton(expert, colour) {
    const button = element("button", "centre", String(expert));
    button.style.setProperty("--colour", colour);
    button.setAttribute("aria-label", `Expert ${expert}’s centre; the arrow keys move it`);
    /** @type {(at: Place, held: boolean) => void} */
    const moveTo = (at, held) => {
      this.put(expert, at);
      this.move(expert, at, held);
    };
    let grip = { x: 0, y: 0 };
    button.addEventListener("pointerdown", (event) => {
      const box = button.getBoundingClientRect();
      grip = { x: event.clientX - box.left - box.width / 2, y: event.clientY - box.top - box.height / 2 };
      button.setPointerCapture(event.pointerId);
      moveTo(this.places[expert], true);
    });
    button.addEventListener("pointermove", (event) => {
      if (!button.hasPointerCapture(event.pointerId)) return;
      moveTo(placeOf({ clientX: event.clientX - grip.x, clientY: event.clientY - grip.y }), true);
    });
    button.addEventListener("lostpointercapture", () => moveTo(this.places[expert], false));
    button.addEventListener("keydown", (event) => {
      const moved = nudged(this.places[expert], event);
      if (moved) moveTo(moved, false);
    });
    return button;
  }
}
