// The list of a tenant's keys, or of the admins', with what can be done to each.

import { html } from "../core/html.js";
import { path } from "../core/router.js";
import { useSession } from "../core/session.js";
import { Action, Confirm } from "./dialog.js";
import { Field } from "./form.js";
import { Notice } from "./layout.js";
import { showNewKey } from "./new-key.js";
import { fieldColumn, Table } from "./table.js";
import { badge, code, time, typed } from "./values.js";

const WHEN = "A span such as 30d, a date, or “never”.";
const GRACE = "A span such as 1h, or “now” to stop it at once.";

export const ExpiresField = () => html`<${Field} name="expires" label="Expires" hint=${WHEN} required />`;

function status({ status, replaced_by }) {
  const isInGrace = status === "active" && replaced_by;
  const state = isInGrace ? badge("grace period", "warn") : badge(status, status === "active" ? "good" : "");
  return html`${state}${replaced_by && html`<div class="muted">replaced by ${code(replaced_by)}</div>`}`;
}

const Rotate = ({ key_id, replaced_by }) => html`
  <${Action}
    text="Rotate"
    label="Rotate ${key_id}"
    title="Rotate ${key_id}"
    initial=${{ grace: "1h", expires: "" }}
    route=${path`/admin/keys/${key_id}/rotate`}
    onDone=${showNewKey}
  >
    <${Notice} when=${replaced_by} tone="warn" lead="This key was already replaced.">
      This makes one more key, and does not revoke ${code(replaced_by)}.
    <//>
    <${Field} name="grace" label="The old key works for" hint=${GRACE} required />
    <${Field} name="expires" label="The new key expires" hint=${WHEN} placeholder="after the old key's full lifetime" />
  <//>
`;

const Expire = ({ key_id, expires_at }) => html`
  <${Action}
    text="Set expiry"
    label="Set expiry of ${key_id}"
    title="When ${key_id} expires"
    initial=${{ at: expires_at ?? "never" }}
    route=${path`/admin/keys/${key_id}/expire`}
  >
    <${Field} name="at" label="Expires" hint=${WHEN} required />
  <//>
`;

function Revoke({ key_id, kind }) {
  const isOwn = useSession().key_id === key_id;
  return html`
    <${Confirm} text="Revoke" name=${key_id} route=${path`/admin/${kind}/${key_id}/revoke`}>
      <p>It stops working at once, and for good.${isOwn && " You are signed in with this key."}</p>
    <//>
  `;
}

/** `kind` is "keys" for a tenant's keys, or "admins". */
export function Keys({ kind, keys }) {
  const ofAdmins = kind === "admins";
  const actions = (key) => html`
    <div class="row">
      ${!ofAdmins && [Rotate, Expire].map((Button) => html`<${Button} ...${key} />`)}
      <${Revoke} ...${key} kind=${kind} />
    </div>
  `;
  const columns = [
    ofAdmins && fieldColumn("Name", "name", typed),
    ofAdmins && fieldColumn("Role", "role", badge),
    fieldColumn("Key", "key_id", code),
    { title: "Status", show: status, sort: (key) => key.status },
    fieldColumn("Created (UTC)", "created_at", time),
    fieldColumn("Expires (UTC)", "expires_at", (iso) => time(iso) ?? "never"),
    { title: "Actions", show: (key) => (key.status === "active" ? actions(key) : null) },
  ];
  const search = (key) => `${key.key_id} ${key.name ?? ""}`;
  return html`
    <${Table}
      label="Keys"
      rows=${keys.toReversed()}
      columns=${columns}
      rowKey=${(key) => key.key_id}
      search=${search}
      empty="There are no keys."
    />
  `;
}
