// Modal dialogs, and the buttons that act.

import { useId, useLayoutEffect, useRef, useState } from "preact/hooks";

import { refreshPolled } from "../core/answers.js";
import { asBody, post } from "../core/api.js";
import { html } from "../core/html.js";
import { Form, Submit } from "./form.js";
import { typed } from "./values.js";

/** It is open for as long as it is rendered, and then gives the focus back. `box` is a ref for its element. */
export function Dialog({ title, box, children, ...attributes }) {
  const id = useId();
  useLayoutEffect(() => {
    const element = box.current;
    element.showModal();
    return () => {
      element.close();
      // Whatever had the focus before may have left the page meanwhile.
      const isLost = document.activeElement === document.body || element.contains(document.activeElement);
      if (isLost) document.querySelector("main").focus({ preventScroll: true });
    };
  }, []);
  return html`
    <dialog ref=${box} aria-labelledby=${id} ...${attributes}>
      <div class="stack">
        <h2 id=${id}>${title}</h2>
        ${children}
      </div>
    </dialog>
  `;
}

/**
 * A button that opens a dialog. The child is a function of `close`, and returns the dialog.
 *
 * The dialog stays as it was when it opened. Otherwise a refresh could turn an open "Suspend" into "Resume".
 * If the button goes away while it has the focus, as Revoke does, the focus moves to the part of the page it was in.
 */
export function Opens({ text, label, kind, children: dialog }) {
  const [opened, setOpened] = useState(null);
  const button = useRef();
  useLayoutEffect(() => {
    const [element, section] = [button.current, button.current.closest("section") ?? document.querySelector("main")];
    return () => element.parentNode?.contains(document.activeElement) && section.focus({ preventScroll: true });
  }, []);
  return html`
    <span>
      <button type="button" ref=${button} class=${kind} aria-label=${label} onClick=${() => setOpened({ dialog })}>
        ${text}
      </button>
      ${opened?.dialog(() => setOpened(null))}
    </span>
  `;
}

/** A form in a dialog. It stays open until `onSubmit` succeeds, or the user cancels. `onDone` gets the result. */
export function FormDialog({ title, verb, danger, initial = {}, onSubmit, onDone, close, children }) {
  const box = useRef();
  async function submit(values, changed) {
    const result = await onSubmit(values, changed);
    box.current?.close(); // at once, so that a dialog which `onDone` opens returns the focus to the page
    close();
    onDone?.(result);
    refreshPolled();
  }
  return html`
    <${Dialog} title=${title} box=${box} onClose=${close}>
      <${Form} initial=${initial} onSubmit=${submit}>
        ${children}
        <${Submit} text=${verb} danger=${danger}><button type="button" onClick=${close}>Cancel</button><//>
      <//>
    <//>
  `;
}

const postTo = (route) => (values) => post(route, asBody(values));

/** A button that asks in a dialog before it changes something. Without `onSubmit`, the form is posted to `route`. */
export const Action = ({ text, label, kind, route, ...dialog }) => html`
  <${Opens} text=${text} label=${label} kind=${kind}>
    ${(close) => html`<${FormDialog} verb=${text} close=${close} onSubmit=${postTo(route)} ...${dialog} />`}
  <//>
`;

/** An action that cannot be undone, on the thing in a table's row that has this `name`. */
export const Confirm = ({ text, name, ...action }) => html`
  <${Action} text=${text} label="${text} ${name}" title=${[`${text} `, typed(name), "?"]} danger ...${action} />
`;

/** A button whose work takes a while, such as a download. A failure is shown beside it. */
export function Task({ run, label, children }) {
  const [{ busy, error }, setState] = useState({});
  async function onClick() {
    if (busy) return;
    setState({ busy: true });
    const error = await run().then(() => null, (error) => error);
    setState({ error });
  }
  return html`
    <button type="button" aria-label=${label} aria-disabled=${Boolean(busy)} onClick=${onClick}>
      ${children}${busy && "…"}
    </button>
    ${error && html`<span class="problem" role="alert">${error.message}</span>`}
  `;
}
