// A tenant's settings and the default limits: how they are shown, and the dialog that edits them.

import { useState } from "preact/hooks";

import { asBody, get, patch } from "../core/api.js";
import { compact, number } from "../core/format.js";
import { html } from "../core/html.js";
import { FormDialog, Opens } from "./dialog.js";
import { Checkbox, Choice, Field } from "./form.js";
import { badge, typed } from "./values.js";

export const LIMITS = {
  rpm: "Requests a minute",
  tpm: "Tokens a minute",
  max_concurrent: "Requests at once",
  kv_tokens: "KV tokens held",
  monthly_tokens: "Tokens a month",
  monthly_budget: "Budget a month",
  weight: "Weight",
};
export const SWITCHES = {
  prefix_cache: "Prefix cache",
  speculation: "Speculation",
};
export const USER_CACHES = {
  divided: "One for each end user, and one for requests that name none",
  isolated: "One for each end user, and none for requests that name none",
  shared: "One for all, so an end user can tell what another has asked",
};
const LABELS = { ...LIMITS, ...SWITCHES, models: "Models", user_caches: "End users' caches" };

export const limitText = (value) => number(value) ?? "unlimited";

export const standingOf = (tenant) => (tenant.closed_at ? "closed" : tenant.suspended_at ? "suspended" : "active");
export const standing = (tenant) => badge(standingOf(tenant), tenant.suspended_at ? "bad" : "good");

/** How much a tenant has used of its month's budget, or else of its month's tokens. Null if it has neither limit. */
export function allowance({ monthly_budget, monthly_tokens, usage }) {
  const [used, most] = monthly_budget ? [usage.cost, monthly_budget] : [usage.total_tokens, monthly_tokens];
  return most ? { share: used / most, most } : null;
}

export function allowanceMeter(tenant) {
  const { share, most } = allowance(tenant) ?? {};
  if (!most) return null;
  return html`
    ${Math.floor(100 * share)}% of ${compact(most)}
    <meter value=${share} high="0.9" optimum="0" aria-label="Allowance used" />
  `;
}

/** The form's values for the limits in `own`. Any other limit is an empty field, which stands for its default. */
export const limitValues = (limits, own) =>
  Object.fromEntries(
    Object.keys(LIMITS).map((name) => [name, own.includes(name) ? String(limits[name] ?? "unlimited") : ""]),
  );

export function LimitFields({ defaults }) {
  const field = ([name, label]) => html`
    <${Field} name=${name} label=${label} placeholder=${limitText(defaults[name])} />
  `;
  return html`
    <p class="muted">A limit is a number such as 600 or 50k, or “unlimited”. An empty field takes the default.</p>
    <div class="fields">${Object.entries(LIMITS).map(field)}</div>
  `;
}

export const TenantFields = ({ defaults }) => html`
  <${LimitFields} defaults=${defaults} />
  <${Field}
    name="models"
    label="Models"
    placeholder="all"
    hint="The names of those that it may use, with commas between them."
  />
  ${Object.entries(SWITCHES).map(([name, label]) => html`<${Checkbox} name=${name}>${label}<//>`)}
  <${Choice} name="user_caches" label=${LABELS.user_caches} options=${Object.entries(USER_CACHES)} />
`;

/** A button that edits the settings at `url`. `valuesOf` turns the server's settings into the form's values. */
export const EditSettings = ({ text, ...dialog }) => html`
  <${Opens} text=${text}>${(close) => html`<${Editor} close=${close} ...${dialog} />`}<//>
`;

/**
 * The edit is of the settings as they were when the dialog opened. If someone else has saved since, the server refuses
 * it. The form then shows what they changed, and lays the user's typing over their settings for another try.
 */
function Editor({ url, settings, valuesOf, title, close, children }) {
  const [[before, seen], setVersions] = useState([settings, settings]);
  async function save(_, changed) {
    try {
      await patch(url, asBody(changed), seen.etag);
    } catch (error) {
      if (error.status === 412) setVersions([seen, await get(url)]);
      throw error;
    }
  }
  return html`
    <${FormDialog} title=${title} verb="Save" initial=${valuesOf(seen)} onSubmit=${save} close=${close}>
      ${children}
      ${before !== seen && html`<${Changes} before=${valuesOf(before)} after=${valuesOf(seen)} />`}
    <//>
  `;
}

function Changes({ before, after }) {
  const text = (value) => (typeof value === "boolean" ? (value ? "on" : "off") : typed(value || "the default"));
  const changed = Object.keys(after).filter((name) => before[name] !== after[name]);
  const change = (name) => html`<li>${LABELS[name]}: from ${text(before[name])} to <b>${text(after[name])}</b></li>`;
  return html`
    <div class="notice warn" role="status">
      <strong>Someone else changed this while you were editing.</strong>
      <ul>${changed.map(change)}</ul>
      The fields now show their values, except where you typed your own. Check them, and save again.
    </div>
  `;
}
