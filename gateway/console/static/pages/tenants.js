// Every tenant, with its usage this month.

import { Action } from "../components/dialog.js";
import { Field } from "../components/form.js";
import { Card, Loaded, Title } from "../components/layout.js";
import { showNewKey } from "../components/new-key.js";
import {
  allowance,
  allowanceMeter,
  EditSettings,
  LimitFields,
  LIMITS,
  limitValues,
  standing,
  standingOf,
  TenantFields,
} from "../components/settings.js";
import { numberColumn, Table } from "../components/table.js";
import { tenant } from "../components/values.js";
import { useAnswer } from "../core/answers.js";
import { asBody, post } from "../core/api.js";
import { number } from "../core/format.js";
import { html } from "../core/html.js";
import { path } from "../core/router.js";

const used = (title, field) => ({
  title,
  numeric: true,
  show: (row) => number(row.usage[field]),
  sort: (row) => row.usage[field],
});
const COLUMNS = [
  {
    title: "Tenant",
    show: (row) => html`<a href=${path`#/tenant/${row.tenant}`}>${tenant(row.tenant)}</a>`,
    sort: (row) => row.tenant,
  },
  { title: "Status", show: standing, sort: standingOf },
  used("Running", "running"),
  used("Requests", "requests"),
  used("Tokens", "total_tokens"),
  { title: "Allowance used", numeric: true, show: allowanceMeter, sort: (row) => allowance(row)?.share ?? -1 },
  numberColumn("Requests a minute", "rpm"),
  numberColumn("Tokens a minute", "tpm"),
  numberColumn("Weight", "weight"),
  numberColumn("Keys", "active_keys"),
];
const NEW_TENANT = {
  name: "",
  ...limitValues({}, []),
  models: "",
  prefix_cache: true,
  speculation: true,
  user_caches: "divided",
};

const defaultValues = (defaults) =>
  limitValues(
    defaults,
    Object.keys(LIMITS).filter((name) => defaults[name] != null),
  );

export function Tenants() {
  const answer = useAnswer("/admin/tenants", { every: 15 });
  const defaults = useAnswer("/admin/defaults", { every: 15 }).data;
  const create = (_, given) => post("/admin/tenants", asBody(given));
  const show = ({ tenants }) => html`
    <${Card} title="This month">
      <${Table}
        label="Tenants"
        rows=${tenants}
        columns=${COLUMNS}
        sortBy="Tenant"
        rowKey=${(row) => row.tenant}
        search=${(row) => (row.suspended_at ? `${row.tenant} ${standingOf(row)}` : row.tenant)}
        empty="There are no tenants yet. Create one to get its first key."
      />
    <//>
  `;
  return html`
    <${Title} text="Tenants">
      ${
        defaults &&
        html`
          <${EditSettings}
            text="Set defaults"
            title="Limits for tenants with none of their own"
            url="/admin/defaults"
            settings=${defaults}
            valuesOf=${defaultValues}
          >
            <${LimitFields} defaults=${{ weight: 1 }} />
          <//>
          <${Action} text="Create tenant" kind="primary" title="A new tenant" initial=${NEW_TENANT} onSubmit=${create}
            onDone=${showNewKey}>
            <${Field} name="name" label="Name" required hint="It cannot be changed later." />
            <${TenantFields} defaults=${defaults} />
          <//>
        `
      }
    <//>
    <${Loaded} answer=${answer}>${show}<//>
  `;
}
