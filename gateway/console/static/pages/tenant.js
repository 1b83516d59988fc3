// One tenant: its usage, its settings, its keys and its adapters.

import { Adapters } from "../components/adapters.js";
import { Action } from "../components/dialog.js";
import { Field } from "../components/form.js";
import { ExpiresField, Keys } from "../components/keys.js";
import { Card, Facts, Loaded, Tile, Title } from "../components/layout.js";
import { showNewKey } from "../components/new-key.js";
import * as settings from "../components/settings.js";
import { typed } from "../components/values.js";
import { useAnswer } from "../core/answers.js";
import { failure, post } from "../core/api.js";
import { number } from "../core/format.js";
import { html } from "../core/html.js";
import { path, withQuery } from "../core/router.js";

const mapNames = (labels, entry) => Object.fromEntries(Object.entries(labels).map(entry));

const modelsText = (tenant) => [tenant.models].flat().join(", ") || "none";

const tenantValues = (tenant) => ({
  ...settings.limitValues(tenant, tenant.own_limits),
  ...mapNames(settings.SWITCHES, ([name]) => [name, tenant[name]]),
  models: modelsText(tenant),
  user_caches: tenant.user_caches,
});

export function Tenant({ segments: [name] }) {
  const url = path`/admin/tenants/${name}`;
  const answer = useAnswer(url, { every: 3 });
  const tenant = answer.data;
  const link = (page, text) => html`<a href=${withQuery(page, { tenant: name })}>${text}</a>`;
  return html`
    <${Title} text=${typed(name)} beside=${tenant && settings.standing(tenant)}>
      ${link("#/usage", "Its usage")} ${link("#/responses", "Its responses")}
      ${tenant && !tenant.closed_at && html`<${Standing} url=${url} ...${tenant} />`}
    <//>
    <${Loaded} answer=${answer}>
      ${() => html`
        <${Month} tenant=${tenant} />
        <${Settings} url=${url} tenant=${tenant} />
        <${OwnKeys} ...${tenant} />
        <${Adapters} title="Adapters" tenant=${name} isClosed=${tenant.closed_at} />
      `}
    <//>
  `;
}

function Standing({ url, tenant: name, suspended_at }) {
  const [verb, text, effect] = suspended_at
    ? ["resume", "Resume", "Its keys will work again."]
    : ["suspend", "Suspend", "Its running requests end, its cached pages are scrubbed, and its keys are refused."];
  function close({ confirmation }) {
    if (confirmation !== name) throw failure("This is not the tenant's name.", { param: "confirmation" });
    return post(`${url}/close`);
  }
  return html`
    <${Action}
      text=${text}
      title=${[`${text} `, typed(name), "?"]}
      danger=${!suspended_at}
      route="${url}/${verb}"
    >
      <p>${effect}</p>
    <//>
    <${Action}
      text="Close account"
      title=${["Close ", typed(name), " for good?"]}
      danger
      initial=${{ confirmation: "" }}
      onSubmit=${close}
    >
      <p>Its keys are revoked, and it can never be served again. Its records stay in the audit log.</p>
      <${Field} name="confirmation" label="Type its name to confirm" required />
    <//>
  `;
}

function Month({ tenant }) {
  const { requests, running, prompt_tokens, cached_tokens, completion_tokens, remaining } = tenant.usage;
  const [label, left] = tenant.monthly_budget
    ? ["Budget left", remaining.monthly_budget]
    : ["Tokens left", remaining.monthly_tokens];
  return html`
    <div class="columns narrow">
      <${Tile} label="Requests this month" value=${number(requests)}>${number(running)} running<//>
      <${Tile} label="Prompt tokens" value=${number(prompt_tokens)}>${number(cached_tokens)} from its cache<//>
      <${Tile} label="Output tokens" value=${number(completion_tokens)} />
      <${Tile} label=${label} value=${settings.limitText(left)}>${settings.allowanceMeter(tenant)}<//>
    </div>
  `;
}

function Settings({ url, tenant }) {
  const defaults = useAnswer("/admin/defaults").data ?? {};
  const inherited = (name) => !tenant.own_limits.includes(name) && html`<span class="muted">(default)</span>`;
  const limit = ([name, label]) => [label, [settings.limitText(tenant[name]), " ", inherited(name)]];
  const others = {
    Models: typed(modelsText(tenant)),
    ...mapNames(settings.SWITCHES, ([name, label]) => [label, tenant[name] ? "on" : "off"]),
    "End users' caches": settings.USER_CACHES[tenant.user_caches],
  };
  const edit = html`
    <${settings.EditSettings}
      text="Change settings"
      title=${["Settings of ", typed(tenant.tenant)]}
      url=${url}
      settings=${tenant}
      valuesOf=${tenantValues}
    >
      <${settings.TenantFields} defaults=${defaults} />
    <//>
  `;
  return html`
    <${Card} title="Settings" actions=${!tenant.closed_at && edit}>
      <div class="columns">
        <${Facts} pairs=${mapNames(settings.LIMITS, limit)} />
        <${Facts} pairs=${others} />
      </div>
    <//>
  `;
}

function OwnKeys({ tenant, closed_at }) {
  const answer = useAnswer(withQuery("/admin/keys", { tenant }), { every: 3 });
  const create = (values) => post("/admin/keys", { tenant, ...values });
  const action = html`
    <${Action}
      text="Create key"
      title=${["A key for ", typed(tenant)]}
      initial=${{ expires: "never" }}
      onSubmit=${create}
      onDone=${showNewKey}
    >
      <${ExpiresField} />
    <//>
  `;
  return html`
    <${Card} title="Keys" actions=${!closed_at && action}>
      <${Loaded} answer=${answer}>${({ keys }) => html`<${Keys} kind="keys" keys=${keys} />`}<//>
    <//>
  `;
}
