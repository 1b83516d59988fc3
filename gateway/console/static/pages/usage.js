// What tenants used in a period.

import { Bars, DAY } from "../components/charts.js";
import { Exports, period, pinned } from "../components/evidence.js";
import { Choice } from "../components/form.js";
import { Card, Loaded, Tile, Title } from "../components/layout.js";
import { NameFields, Question, questionFrom } from "../components/question.js";
import { fieldColumn, numberColumn, TableCard } from "../components/table.js";
import { code, tenant, typed } from "../components/values.js";
import { useAnswer } from "../core/answers.js";
import { money, number } from "../core/format.js";
import { html } from "../core/html.js";
import { withQuery } from "../core/router.js";

const ROUTE = "/admin/usage";
const FIELDS = ["since", "until", "tenant", "by"];
const GROUPS = [
  ["day", "tenant and day"],
  ["tenant", "tenant"],
  ["model", "tenant and model"],
  ["day,model", "tenant, day and model"],
  ["key", "key"],
  ["user", "end user"],
];
const COLUMNS = {
  tenant: fieldColumn("Tenant", "tenant", tenant),
  day: fieldColumn("Day (UTC)", "day", typed),
  model: fieldColumn("Model", "model", typed),
  key_id: fieldColumn("Key", "key_id", code),
  user_digest: fieldColumn("End user's digest", "user_digest", code),
  requests: numberColumn("Requests", "requests"),
  prompt_tokens: numberColumn("Prompt tokens", "prompt_tokens"),
  cached_tokens: numberColumn("Of those, cached", "cached_tokens"),
  completion_tokens: numberColumn("Output tokens", "completion_tokens"),
  cost: numberColumn("Cost", "cost", money),
};

export function Usage({ query }) {
  // An address that came from the form always has `by`. Without it, the page opens on this month.
  const opening = { by: "day", since: `${new Date().toISOString().slice(0, "YYYY-MM".length)}-01` };
  const question = questionFrom(query.by ? query : { ...opening, ...query }, FIELDS);
  const answer = useAnswer(withQuery(ROUTE, question));
  return html`
    <${Title} text="Usage" />
    <${Question} page="#/usage" question=${question} answer=${answer}>
      <${NameFields} />
      <${Choice} name="by" label="A row for each" options=${GROUPS} />
    <//>
    <${Loaded} answer=${answer} fields=${FIELDS}>
      ${(report) => html`<${Report} report=${report} question=${question} />`}
    <//>
  `;
}

function Report({ report, question }) {
  const { rows, columns } = report;
  const events = rows.map((row) => ({ name: row.tenant, time: Date.parse(row.day), amount: row.total_tokens }));
  const search = (row) => [row.tenant, row.day, row.model, row.key_id].join(" ");
  return html`
    <p class="muted">${period(report, "the start of the log", "now")}, in UTC. A request counts once it has ended.</p>
    <div class="columns narrow">
      <${Tile} label="Requests" value=${number(report.requests)} />
      <${Tile} label="Prompt tokens" value=${number(report.prompt_tokens)}>
        ${number(report.cached_tokens)} from the cache
      <//>
      <${Tile} label="Output tokens" value=${number(report.completion_tokens)} />
      ${"cost" in report && html`<${Tile} label="Cost" value=${money(report.cost)} />`}
    </div>
    ${
      rows[0]?.day &&
      html`<${Card} title="Tokens over time"><${Bars} label="Tokens over time" events=${events} unit=${DAY} /><//>`
    }
    <${TableCard}
      title="In detail"
      actions=${html`<${Exports} route=${ROUTE} question=${pinned(question, report)} name="usage" />`}
      label="Usage"
      rows=${rows}
      columns=${columns.map((name) => COLUMNS[name])}
      search=${search}
      empty="There was no usage in this period."
    />
  `;
}
