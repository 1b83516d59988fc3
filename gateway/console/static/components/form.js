// Forms that keep what was typed, and show an error beside the field that caused it.

import { createContext } from "preact";
import { useContext, useId, useLayoutEffect, useRef, useState } from "preact/hooks";

import { failure } from "../core/api.js";
import { html } from "../core/html.js";
import { Notice } from "./layout.js";

const FormState = createContext();

const trimmed = (values) =>
  Object.fromEntries(Object.entries(values).map(([name, value]) => [name, value.trim?.() ?? value]));

/**
 * `initial` has a value for every field. What the user types is laid over it, and stays when `initial` changes.
 *
 * `onSubmit` gets all the values, and then only those that differ from `initial`. An error that it throws is shown.
 * `error` is one that came from elsewhere. Typing is discarded whenever `resetOn` changes.
 */
export function Form({ initial, onSubmit, error: given, resetOn, layout = "stack", children }) {
  const [edits, setEdits] = useState({});
  const [thrown, setThrown] = useState(null);
  const [busy, setBusy] = useState(false);
  const values = { ...initial, ...edits };
  const error = thrown ?? given;

  useLayoutEffect(() => setEdits({}), [resetOn]);

  async function submit(event) {
    event.preventDefault();
    if (busy) return;
    setBusy(true);
    setThrown(null);
    try {
      const missing = [...event.target.elements].find((field) => field.required && !field.value.trim());
      if (missing) throw failure("Fill in this field.", { param: missing.name });
      const shortcut = JSON.parse(event.submitter?.value || "{}");
      Object.entries(shortcut).forEach((entry) => set(...entry));
      const all = trimmed({ ...values, ...shortcut });
      await onSubmit(all, Object.fromEntries(Object.entries(all).filter(([name, value]) => value !== initial[name])));
    } catch (problem) {
      setThrown(problem);
    }
    setBusy(false);
  }

  function set(name, value) {
    if (thrown?.param === name) setThrown(null);
    // A field that is put back as it was counts as untouched, so it follows `initial` again.
    setEdits(({ [name]: _, ...others }) => (value === initial[name] ? others : { ...others, [name]: value }));
  }

  return html`
    <form class=${layout} onSubmit=${submit} novalidate>
      <${FormState.Provider}
        value=${{ values, set, error, busy, unplaced: thrown && !(thrown.param in values) && thrown }}
      >
        ${children}
      <//>
    </form>
  `;
}

/** The form's buttons, below any error that belongs to no field. */
export function Submit({ text, danger, children }) {
  const { busy, unplaced } = useContext(FormState);
  const refusal = useRef();
  // The focus brings the error into view, and keeps a second Enter from sending the form again before it is read.
  useLayoutEffect(() => refusal.current?.focus(), [unplaced]);
  const notice = () => html`<${Notice} tone="bad" lead="Not done.">${unplaced.message}<//>`;
  return html`
    ${unplaced && html`<div ref=${refusal} tabindex="-1">${notice()}</div>`}
    <div class="row buttons">
      <button class=${danger ? "danger" : "primary"} aria-disabled=${busy}>${text}</button>
      ${children}
    </div>
  `;
}

/** Submits the form as it stands, except that `values` replace those of their fields. */
export const Shortcut = ({ values, children }) => html`<button value=${JSON.stringify(values)}>${children}</button>`;

/** Wraps a control with its label, hint and error. The child is a function of the control's attributes and a setter. */
export function Labelled({ name, label, hint, children: control }) {
  const { values, set, error } = useContext(FormState);
  const id = useId();
  const problem = error?.param === name && error.message;
  useLayoutEffect(() => {
    if (problem) document.getElementById(id).focus();
  }, [error]);
  const attributes = {
    id,
    name,
    value: values[name],
    onInput: ({ target }) => set(name, target.value),
    "aria-invalid": Boolean(problem),
    "aria-describedby": problem || hint ? `${id}-note` : null,
  };
  return html`
    <div class="field">
      <label for=${id}>${label}</label>
      ${control(attributes, (value) => set(name, value))}
      ${problem && html`<p id="${id}-note" class="problem" role="alert">${problem}</p>`}
      ${!problem && hint && html`<p id="${id}-note" class="muted">${hint}</p>`}
    </div>
  `;
}

export const PLAIN_TEXT = { autocomplete: "off", autocapitalize: "off", spellcheck: false };

/** A text field. The browser offers `suggestions` while the user types. With `rows`, it has several lines. */
export function Field({ name, label, hint, suggestions, ...rest }) {
  const list = useId();
  const option = (value) => html`<option value=${value} />`;
  const control = (attributes) => html`
    <${rest.rows ? "textarea" : "input"} ...${PLAIN_TEXT} ...${attributes} ...${rest} list=${suggestions && list} />
    ${suggestions && html`<datalist id=${list}>${suggestions.map(option)}</datalist>`}
  `;
  return html`<${Labelled} name=${name} label=${label} hint=${hint}>${control}<//>`;
}

/** Its value is a list of the chosen files. */
export function Files({ name, label, hint }) {
  const control = ({ value: _, ...attributes }, set) => html`
    <input ...${attributes} type="file" multiple required onInput=${({ target }) => set([...target.files])} />
  `;
  return html`<${Labelled} name=${name} label=${label} hint=${hint}>${control}<//>`;
}

/** `options` is a list of pairs, each a value and its text. */
export function Choice({ name, label, hint, options }) {
  const control = (attributes) => html`
    <select ...${attributes}>${options.map(([value, text]) => html`<option value=${value}>${text}</option>`)}</select>
  `;
  return html`<${Labelled} name=${name} label=${label} hint=${hint}>${control}<//>`;
}

export function Checkbox({ name, children }) {
  const { values, set } = useContext(FormState);
  const onInput = ({ target }) => set(name, target.checked);
  return html`
    <label class="checkbox">
      <input type="checkbox" checked=${Boolean(values[name])} onInput=${onInput} />
      ${children}
    </label>
  `;
}
