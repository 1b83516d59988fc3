// The boxes that pages are built from. A tone is "good", "warn" or "bad".

import { html } from "../core/html.js";
import { time } from "./values.js";

export const Title = ({ text, beside, children }) => html`
  <div class="row spread">
    <div class="row">
      <h1>${text}</h1>
      ${beside}
    </div>
    ${children && html`<div class="row">${children}</div>`}
  </div>
`;

export const Card = ({ title, actions, children }) => html`
  <section class="card stack" tabindex="-1">
    <div class="row spread">
      <h2>${title}</h2>
      ${actions && html`<div class="row">${actions}</div>`}
    </div>
    ${children}
  </section>
`;

export const Tile = ({ label, value, tone = "", children }) => html`
  <div class="card tile ${tone}">
    <span class="muted">${label}</span>
    <strong>${value}</strong>
    <span class="muted">${children}</span>
  </div>
`;

/** If `when` is given, the notice is shown only while that is true. */
export function Notice({ tone, lead, children, ...condition }) {
  if ("when" in condition && !condition.when) return null;
  return html`
    <div class="notice ${tone}" role=${tone === "bad" ? "alert" : "status"}><strong>${lead}</strong> ${children}</div>
  `;
}

/** `pairs` maps each name to its value. */
export function Facts({ pairs }) {
  const fact = ([name, value]) => html`<div><dt>${name}</dt><dd>${value ?? "–"}</dd></div>`;
  return html`<dl>${Object.entries(pairs).map(fact)}</dl>`;
}

export const Empty = ({ children }) => html`<p class="empty">${children}</p>`;

/**
 * Shows an answer from `useAnswer`. The child is a function of the answer's data.
 *
 * Data that could not be refreshed is greyed and dated. An error in one of `fields` is left for the form to show.
 */
export function Loaded({ answer: { data, error, at, loading, reload }, fields = [], children: show }) {
  if (data) {
    return html`
      <${Notice} when=${error} tone="warn" lead="Not live.">
        These figures are from ${time(at)} UTC. ${error?.message}
      <//>
      <div class="stack ${error ? "stale" : ""}" aria-busy=${loading}>${show(data)}</div>
    `;
  }
  if (!error) return loading && html`<p class="empty" role="status">Loading…</p>`;
  if (fields.includes(error.param)) return null;
  return html`
    <${Notice} tone="bad" lead=${error.status ? "That did not work." : "No answer."}>${error.message}<//>
    <p><button onClick=${reload}>Try again</button></p>
  `;
}
