// How the values that several pages share are shown.

import { counted, utc } from "../core/format.js";
import { html } from "../core/html.js";
import { path } from "../core/router.js";

const PALETTE = ["#3b6fe0", "#e08a1e", "#1aa179", "#9558d6", "#d65a9a", "#2aa5c4", "#8a9a24", "#a8683d", "#64748b"];
const colours = new Map();

/** A tenant keeps its colour on every page. */
export function colour(name) {
  if (!colours.has(name)) colours.set(name, PALETTE[colours.size] ?? `hsl(${colours.size * 137.5} 55% 50%)`);
  return colours.get(name);
}

export const VERDICTS = {
  exposed: { tone: "bad", meaning: "It read another tenant's data." },
  crossed: { tone: "bad", meaning: "It read the data of another request of its own tenant." },
  blank: { tone: "warn", meaning: "It read slots that nobody had written for it, or it lacked a position." },
  unknown: {
    tone: "warn",
    meaning: "It cannot be judged. Part of the log is missing, altered or expired, or a response like it differed.",
  },
  pending: { tone: "", meaning: "The log has no end for it yet, or not all of its facts." },
  clean: { tone: "good", meaning: "It read exactly its own positions." },
};

export const badge = (text, tone = "") => html`<span class="badge ${tone}">${text}</span>`;
export const code = (text) => text && html`<code>${text}</code>`;
export const time = (iso) => iso && html`<time datetime=${iso}>${utc(iso)}</time>`;
export const exactTime = (iso) => iso && html`<time datetime=${iso}>${utc(iso, true)}</time>`;

/** Text that someone typed is isolated, so that a right-to-left name cannot reorder the words around it. */
export const typed = (text) => (text == null ? null : html`<bdi>${text}</bdi>`);

export const swatch = (background, text) => html`
  <span class="keyed">
    <span class="swatch" style=${{ background }} />
    ${typed(text)}
  </span>
`;
export const tenant = (name) => (name == null ? null : swatch(colour(name), name));
export const responseLink = (id) => html`<a href=${path`#/response/${id}`}>${code(id)}</a>`;

/** A verdict is only of what a response read. So one whose own data was read by others is never shown in green. */
export function verdict(name, { readers = 0, isProven = true, recheck } = {}) {
  const own = badge(name, name === "clean" && (readers || !isProven) ? "" : VERDICTS[name].tone);
  const read = readers > 0 && badge(`read by ${counted(readers, "other")}`, "bad");
  const differed = recheck === "differed" && badge("differed", "bad");
  return read || differed ? html`<span class="row">${read}${own}${differed}</span>` : own;
}
