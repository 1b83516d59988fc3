// One tenant's side of an incident, and the notice to send to it.

import { Task } from "../components/dialog.js";
import { Finding, pinned } from "../components/evidence.js";
import { Empty, Loaded, Notice, Title } from "../components/layout.js";
import { NameFields, Question, questionFrom } from "../components/question.js";
import { fieldColumn, numberColumn, TableCard } from "../components/table.js";
import { responseLink, time, typed } from "../components/values.js";
import { useAnswer } from "../core/answers.js";
import { download } from "../core/api.js";
import { counted, ranges } from "../core/format.js";
import { html } from "../core/html.js";
import { path, withQuery } from "../core/router.js";

const FIELDS = ["since", "until", "tenant"];
const STATUSES = {
  affected: ["Affected", "bad"],
  not_affected: ["Not affected", "good"],
  undetermined: ["Undetermined", "warn"],
};
const SECTIONS = {
  disclosed: "Its requests whose data reached other tenants",
  received: "Responses to it that read other tenants' data",
  crossed: "Responses to it that read its other requests or adapters",
  blank: "Responses to it that lacked a part of their prompt, or their adapter",
};

export function TenantNotice({ query }) {
  const question = questionFrom(query, FIELDS);
  const { tenant, ...period } = question;
  const route = path`/admin/audit/report/${tenant}`;
  const answer = useAnswer(tenant && withQuery(route, period));
  function show(report) {
    const [status, tone] = STATUSES[report.status];
    const differed = report.differed_request_ids;
    const save = () =>
      download(withQuery(route, { ...pinned({}, report.evidence), format: "markdown" }), `notice-${tenant}.md`);
    return html`
      <${Finding} label="Status" value=${status} tone=${tone} answer=${report}>
        <p>The notice for ${typed(tenant)} names no other tenant, and can be sent as it is.</p>
        <p class="row"><${Task} run=${save}>Download the notice<//></p>
      <//>
      <${Notice} when=${differed.length} tone="bad" lead="These responses differed when they were computed again.">
        ${differed.map((id) => [responseLink(id), " "])}
      <//>
      ${report.disclosed_adapters.count > 0 && html`<${Adapters} ...${report.disclosed_adapters} />`}
      ${Object.entries(SECTIONS).map(
        ([name, title]) => report[name].count > 0 && html`<${Section} title=${title} ...${report[name]} />`,
      )}
    `;
  }
  return html`
    <${Title} text="A tenant's notice" />
    <${Question} page="#/notice" question=${question} answer=${answer}><${NameFields} required /><//>
    ${tenant && html`<${Loaded} answer=${answer} fields=${FIELDS}>${show}<//>`}
    ${!tenant && html`<${Empty}>Name a tenant to see its notice.<//>`}
  `;
}

function Adapters({ adapters }) {
  const columns = [
    fieldColumn("Digest", "adapter", typed),
    fieldColumn("First used (UTC)", "first_read_at", time),
    numberColumn("Used by responses", "responses"),
  ];
  return html`<${TableCard} title="Its adapters that were used for other tenants" rows=${adapters} columns=${columns} />`;
}

function Section({ title, count, end_users, requests }) {
  const wereRead = "tokens" in requests[0];
  const columns = [
    { title: "Request", show: (row) => responseLink(row.request_id) },
    fieldColumn("Started (UTC)", "started_at", time),
    wereRead && { title: "Tokens that were read", show: (row) => ranges(row.tokens) },
    wereRead && numberColumn("Read by responses", "responses"),
  ];
  const summary = html`
    <span class="muted">${counted(count, "request")}, of ${counted(end_users, "named end user")}</span>
  `;
  return html`<${TableCard} title=${title} actions=${summary} rows=${requests} columns=${columns} />`;
}
