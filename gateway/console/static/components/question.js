// The form that asks a question of the log. The question is in the page's address, so it can be bookmarked and shared.

import { useRef } from "preact/hooks";

import { useAnswer } from "../core/answers.js";
import { html } from "../core/html.js";
import { go, withQuery } from "../core/router.js";
import { Field, Form, Labelled, PLAIN_TEXT, Shortcut, Submit } from "./form.js";

const RECENT = { "1 hour": "1h", "24 hours": "24h", "7 days": "7d", "All time": "" };

/** Takes those parameters of a page's address that are in `names`. One that is missing is empty. */
export const questionFrom = (query, names) => Object.fromEntries(names.map((name) => [name, query[name] ?? ""]));

/** `page` is the page's address without a query. The children are further fields, and `options` are checkboxes. */
export function Question({ page, question, answer, verb = "Show", options, children }) {
  const here = withQuery(page, question);
  function ask(values) {
    if (withQuery(page, values) === here) answer.reload();
    else go(withQuery(page, values));
  }
  const recent = ([text, since]) => html`<${Shortcut} values=${{ since, until: "" }}>${text}<//>`;
  return html`
    <${Form} layout="card stack question" initial=${question} resetOn=${here} error=${answer.error} onSubmit=${ask}>
      <div class="fields">
        <${TimeField} name="since" label="From (UTC)" placeholder="2026-08-27 or 24h" />
        <${TimeField} name="until" label="Until (UTC)" placeholder="now" />
        ${children}
      </div>
      <${Submit} text=${verb}>${Object.entries(RECENT).map(recent)}${options}<//>
    <//>
  `;
}

const DATE = /^\d{4}-\d\d-\d\d/;

/** Picking another day keeps a time of day that was typed after the date. */
const withDate = (text, date) => (date && DATE.test(text) ? text.replace(DATE, date) : date);

/** The text goes to the server as it was typed, so the page reads exactly what the command line reads. */
export function TimeField({ name, label, hint, placeholder }) {
  const picker = useRef();
  const control = (attributes, set) => html`
    <div class="with-picker">
      <input ...${PLAIN_TEXT} ...${attributes} placeholder=${placeholder} />
      <input
        type="date"
        ref=${picker}
        tabindex="-1"
        aria-hidden="true"
        value=${attributes.value.match(DATE)?.[0] ?? ""}
        onChange=${({ target }) => set(withDate(attributes.value, target.value))}
      />
      <button type="button" aria-label="Pick a date: ${name}" onClick=${() => picker.current.showPicker()}>
        <svg viewBox="0 0 16 16" aria-hidden="true">
          <path d="M2.5 3.5h11v10h-11zM2.5 6.5h11M5.5 1.5v3M10.5 1.5v3" />
        </svg>
      </button>
    </div>
  `;
  return html`<${Labelled} name=${name} label=${label} hint=${hint}>${control}<//>`;
}

/** The fields for a tenant and, if `withModel` is set and the log has several, for a model. */
export function NameFields({ withModel, model, required }) {
  const { tenants, models = [] } = useAnswer("/admin/audit/names").data ?? {};
  const placeholder = required ? null : "any";
  const hasChoice = withModel && (models.length > 1 || model);
  return html`
    <${Field} name="tenant" label="Tenant" placeholder=${placeholder} required=${required} suggestions=${tenants} />
    ${hasChoice && html`<${Field} name="model" label="Model" placeholder="any" suggestions=${models} />`}
  `;
}
