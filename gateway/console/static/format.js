// How values are shown.

import { path } from "./api.js";
import { badge, h } from "./dom.js";

const PALETTE = ["#3b6fe0", "#e08a1e", "#1aa179", "#9558d6", "#d65a9a", "#2aa5c4", "#8a9a24", "#a8683d", "#64748b"];
const TONES = { exposed: "bad", crossed: "bad", blank: "warn", unknown: "warn", clean: "good" };
const colours = new Map();

/** A tenant keeps its colour on every page. */
export function colour(name) {
  if (!colours.has(name)) colours.set(name, PALETTE[colours.size] ?? `hsl(${colours.size * 137.5} 55% 50%)`);
  return colours.get(name);
}

export const swatch = (background, text) =>
  h("span.tenant", h("span.swatch", { style: { background } }), h("bdi", text));
export const tenant = (name) => (name == null ? null : swatch(colour(name), name));
export const verdict = (name) => badge(name, TONES[name]);
export const responseLink = (id) => h("a", { href: path`#/response/${id}` }, h("code", id));

export const number = (value) => value?.toLocaleString("en");
export const compact = (value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const seconds = (value) => (value < 1 ? `${Math.round(value * 1000)} ms` : `${compact(value)} s`);
export const ranges = (pairs) => pairs.map(([first, last]) => (first === last ? first : `${first}–${last}`)).join(", ");

/** Always UTC, like the log. */
export const time = (iso, { exact = false } = {}) =>
  iso && h("time", { datetime: iso }, iso.slice(0, exact ? 23 : 19).replace("T", " "));
