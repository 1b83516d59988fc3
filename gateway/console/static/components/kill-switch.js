// The kill switch: the banner that every page shows while it is thrown, and the dialogs that move it.

import { html } from "../core/html.js";
import { hasRole, mayChange, useSession } from "../core/session.js";
import { Action } from "./dialog.js";
import { Checkbox, Choice, Field } from "./form.js";
import { responseLink, time, typed } from "./values.js";

/** With several models, the operator must be able to move all of their switches, or just one. */
function modelChoice(models) {
  const options = [["", "Every model"], ...models.map(({ model }) => [model, model])];
  return html`<${Choice} name="model" label="Model" options=${options} />`;
}

export function DisableButton() {
  const session = useSession();
  if (!mayChange(session)) return null;
  return html`
    <${Action}
      text="Kill switch"
      kind="alarming"
      title="Disable the model?"
      verb="Disable"
      danger
      initial=${{ model: "", reason: "" }}
      route="/admin/models/disable"
    >
      <p>Within a second, running requests end with an error and new ones get 503, for every tenant.</p>
      ${session.models.length > 1 && modelChoice(session.models)}
      <${Field}
        name="reason"
        label="Reason"
        required
        hint="It is shown to every admin, and stays in the audit log for good."
      />
    <//>
  `;
}

/** Models that were disabled together share a banner. */
export function DisabledBanners() {
  const disabled = useSession().models.filter((model) => !model.enabled);
  const groups = Map.groupBy(disabled, ({ model: _, ...history }) => JSON.stringify(history));
  return [...groups.values()].map((models) => html`<${Banner} key=${models[0].model} models=${models} />`);
}

function Banner({ models }) {
  const session = useSession();
  // The watchdog's reason names the response that made it act, which is where a responder starts.
  const link = (part, index) => (index % 2 && hasRole(session, "auditor") ? responseLink(part) : part);
  const account = ({ reason, disabled_by, disabled_at }) => html`
    By ${typed(disabled_by)}, at ${time(disabled_at)} UTC. Reason: ${typed(reason.split(/(req_[0-9a-f]+)/).map(link))}
  `;
  const names = typed(models.map(({ model }) => model).join(", "));
  const state = `${models.length > 1 ? "are" : "is"} disabled${session.stored_log ? " in this log" : ""}.`;
  const enable = (model) => html`<${Enable} key=${model.model} ...${model} isOnlyOne=${models.length === 1} />`;
  return html`
    <div class="banner bad row spread">
      <div role="alert" tabindex="0">
        <strong>${names} ${state}</strong> ${account(models[0])}
        ${models[0].earlier.map((each) => html`<p>It was already disabled. ${account(each)}</p>`)}
      </div>
      ${mayChange(session) && models.map(enable)}
    </div>
  `;
}

/** The server refuses this if the model was disabled again after the dialog opened. */
const Enable = ({ model, disabled_at, isOnlyOne }) => html`
  <${Action}
    text=${isOnlyOne ? "Enable" : `Enable ${model}`}
    label="Enable ${model}"
    verb="Enable"
    title=${["Enable ", typed(model), "?"]}
    initial=${{ model, disabled_at, reason: "", new_baseline: false, repaired: false }}
    route="/admin/models/enable"
  >
    <p>This acknowledges every verdict so far, so that none of them throws the switch again.</p>
    <${Field} name="reason" label="Reason" hint="What was fixed. It stays in the audit log for good." />
    <${Checkbox} name="new_baseline">Discard the canaries' baselines, because those were the faulty answers<//>
    <${Checkbox} name="repaired">
      The host or the kernels that made a response differ are repaired, so later starts need not be doubted
    <//>
  <//>
`;
