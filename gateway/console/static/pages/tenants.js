// Every tenant, with its usage this month.

import { Action } from "../components/dialog.js";
import { Field } from "../components/form.js";
import { Loaded, Title } from "../components/layout.js";
import { showNewKey } from "../components/new-key.js";
import * as settings from "../components/settings.js";
import { numberColumn, TableCard } from "../components/table.js";
import { tenant } from "../components/values.js";
import { useAnswer } from "../core/answers.js";
import { asBody, post } from "../core/api.js";
import { html } from "../core/html.js";
import { path } from "../core/router.js";

const shareUsed = (row) => settings.allowance(row)?.share ?? -1;
const COLUMNS = [
  {
    title: "Tenant",
    show: (row) => html`<a href=${path`#/tenant/${row.tenant}`}>${tenant(row.tenant)}</a>`,
    sort: (row) => row.tenant,
  },
  { title: "Status", show: settings.standing, sort: settings.standingOf },
  numberColumn("Running", "running"),
  numberColumn("Requests", "requests"),
  numberColumn("Tokens", "total_tokens"),
  { title: "Allowance used", numeric: true, show: settings.allowanceMeter, sort: shareUsed },
  numberColumn("Requests a minute", "rpm"),
  numberColumn("Tokens a minute", "tpm"),
  numberColumn("Weight", "weight"),
  numberColumn("Keys", "active_keys"),
];
const NEW_TENANT = {
  name: "",
  ...settings.limitValues({}, []),
  models: "",
  prefix_cache: true,
  speculation: true,
  user_caches: "divided",
};

function defaultValues(defaults) {
  const given = Object.keys(settings.LIMITS).filter((name) => defaults[name] != null);
  return settings.limitValues(defaults, given);
}

export function Tenants() {
  const answer = useAnswer("/admin/tenants", { every: 15 });
  const defaults = useAnswer("/admin/defaults", { every: 15 }).data;
  const create = (_, given) => post("/admin/tenants", asBody(given));
  const show = ({ tenants }) => html`
    <${TableCard}
      title="This month"
      label="Tenants"
      rows=${tenants.map((row) => ({ ...row.usage, ...row }))}
      columns=${COLUMNS}
      sortBy="Tenant"
      rowKey=${(row) => row.tenant}
      search=${(row) => (row.suspended_at ? `${row.tenant} ${settings.standingOf(row)}` : row.tenant)}
      empty="There are no tenants yet. Create one to get its first key."
    />
  `;
  const actions = html`
    <${settings.EditSettings}
      text="Set defaults"
      title="Limits for tenants with none of their own"
      url="/admin/defaults"
      settings=${defaults}
      valuesOf=${defaultValues}
    >
      <${settings.LimitFields} defaults=${{ weight: 1 }} />
    <//>
    <${Action} text="Create tenant" kind="primary" title="A new tenant" initial=${NEW_TENANT} onSubmit=${create}
      onDone=${showNewKey}>
      <${Field} name="name" label="Name" required hint="It cannot be changed later." />
      <${settings.TenantFields} defaults=${defaults} />
    <//>
  `;
  return html`
    <${Title} text="Tenants">${defaults && actions}<//>
    <${Loaded} answer=${answer}>${show}<//>
  `;
}
