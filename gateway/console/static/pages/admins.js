// The keys of the admin port.

import { Action } from "../components/dialog.js";
import { Choice, Field } from "../components/form.js";
import { ExpiresField, Keys } from "../components/keys.js";
import { Card, Loaded, Title } from "../components/layout.js";
import { showNewKey } from "../components/new-key.js";
import { useAnswer } from "../core/answers.js";
import { html } from "../core/html.js";

const ROLES = [
  ["monitor", "monitor: reads status and metrics"],
  ["auditor", "auditor: also reads the log and usage"],
  ["operator", "operator: may do everything"],
];

export function Admins() {
  const answer = useAnswer("/admin/admins", { every: 10 });
  const initial = { name: "", role: "monitor", expires: "never" };
  return html`
    <${Title} text="Admins">
      <${Action}
        text="Create admin"
        kind="primary"
        title="A new admin"
        initial=${initial}
        route="/admin/admins"
        onDone=${showNewKey}
      >
        <${Field}
          name="name"
          label="Name"
          required
          hint="The audit log records it with everything that the key does."
        />
        <${Choice} name="role" label="Role" options=${ROLES} />
        <${ExpiresField} />
      <//>
    <//>
    <${Loaded} answer=${answer}>
      ${({ admins }) => html`<${Card} title="Keys"><${Keys} kind="admins" keys=${admins} /><//>`}
    <//>
  `;
}
