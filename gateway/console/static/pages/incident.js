// How many responses were affected in a period, and who received whose data.

import { Bars, largest } from "../components/charts.js";
import { Task } from "../components/dialog.js";
import { Exports, Finding, pinned } from "../components/evidence.js";
import { Card, Loaded, Notice, Title } from "../components/layout.js";
import { NameFields, Question, questionFrom } from "../components/question.js";
import { fieldColumn, numberColumn, Table, TableCard } from "../components/table.js";
import { badge, responseLink, tenant, time, typed, VERDICTS } from "../components/values.js";
import { useAnswer } from "../core/answers.js";
import { get } from "../core/api.js";
import { delivered, nonzero, number } from "../core/format.js";
import { html } from "../core/html.js";
import { withQuery } from "../core/router.js";

const ROUTE = "/admin/audit/affected";
const FIELDS = ["since", "until", "tenant", "model"];
const MATRIX_SIDE = 10;

export function Incident({ query }) {
  const question = questionFrom(query, FIELDS);
  const answer = useAnswer(withQuery(ROUTE, question));
  const replay = () => get(withQuery(ROUTE, { ...question, rebuild: true })).then(answer.reload);
  return html`
    <${Title} text="Incident"><${Task} run=${replay}>Replay the whole log<//><//>
    <${Question} page="#/incident" question=${question} answer=${answer}>
      <${NameFields} withModel model=${question.model} />
    <//>
    <${Loaded} answer=${answer} fields=${FIELDS}>
      ${(data) => html`<${Findings} answer=${data} question=${pinned(question, data.evidence)} />`}
    <//>
  `;
}

function Findings({ answer, question }) {
  const { affected_responses: count, responses_checked: checked, verdicts, differed_request_ids: differed } = answer;
  const incidents = verdicts.exposed + verdicts.crossed + verdicts.blank + differed.length;
  const isClear = answer.complete && !incidents;
  const tone = isClear ? "good" : incidents ? "bad" : "warn";
  const nothing = checked ? "No response was affected" : "There were no responses";
  const lead = isClear ? `${nothing} in this period, up to the end of the evidence.` : answer.headline;
  const when = html`, from ${time(answer.first_at)} to ${time(answer.last_at)}`;
  const scope = [
    question.tenant &&
      html`Only the responses of ${typed(question.tenant)}, and those that read its data, are counted. `,
    question.model && html`Only the model ${typed(question.model)} is counted.`,
  ];
  const listOf = ([verdict, responses]) => html`
    <a
      class="badge ${verdict === "clean" ? "" : VERDICTS[verdict].tone}"
      href=${withQuery("#/responses", { ...question, verdict, with_readers: true })}
    >
      ${number(responses)} ${verdict}
    </a>
  `;
  const noticeOf = (name) => withQuery("#/notice", { since: question.since, until: question.until, tenant: name });
  return html`
    <${Notice} tone=${tone} lead=${lead}>
      ${differed.map((id) => [responseLink(id), " "])}${scope}
    <//>
    <${Finding}
      label="Affected responses"
      value=${number(count)}
      tone=${count || isClear ? tone : "warn"}
      answer=${answer}
    >
      <p>of ${number(checked)} checked${count > 0 && when}</p>
      <p class="row">${nonzero(verdicts).map(listOf)}</p>
    <//>
    ${count > 0 && html`<${Flows} answer=${answer} />`}
    <${Parties} answer=${answer} question=${question} noticeOf=${noticeOf} />
    <${Affected} answer=${answer} question=${question} />
    <p class="muted">
      Only its own notice clears a tenant. <a href=${noticeOf(question.tenant)}>Write any tenant's notice</a>.
    </p>
  `;
}

function Flows({ answer: { responses, flows } }) {
  const events = responses.map(({ tenant, started_at }) => ({ name: tenant, time: Date.parse(started_at), amount: 1 }));
  return html`
    <div class="columns">
      <${Card} title="Affected responses over time, by recipient">
        <${Bars} label="Affected responses over time" events=${events} />
      <//>
      <${Card} title="Who received whose data"><${Matrix} flows=${flows} /><//>
    </div>
  `;
}

/** Every tenant whose notice says that it was affected, in any of the four ways. */
function Parties({ answer, question, noticeOf }) {
  const parties = new Map();
  function party(name) {
    if (!parties.has(name)) parties.set(name, { name, disclosed: 0, affected_responses: 0, crossed: 0, blank: 0 });
    return parties.get(name);
  }
  [...answer.recipients, ...answer.faults_by_tenant].forEach((counts) => Object.assign(party(counts.tenant), counts));
  answer.responses.flatMap((response) => response.source_tenants).forEach((name) => party(name).disclosed++);
  if (!parties.size) return null;

  const probing = ({ signs }) => html`${badge("Looks like probing", "warn")} <span class="muted">${signs[0]}</span>`;
  const columns = [
    fieldColumn("Tenant", "name", tenant),
    numberColumn("Its data disclosed", "disclosed"),
    numberColumn("Received others' data", "affected_responses"),
    numberColumn("Crossed", "crossed"),
    numberColumn("Blank", "blank"),
    { title: "Pattern", show: (party) => (party.looks_like_probing ? probing(party) : null) },
    { title: "Notice", show: ({ name }) => html`<a href=${noticeOf(name)} aria-label="Notice for ${name}">Notice</a>` },
  ];
  return html`
    <${Card} title="Tenants to notify" actions=${html`<span class="muted">Each figure counts responses.</span>`}>
      <${Notice} when=${question.tenant || question.model} tone="warn" lead="This list is filtered.">
        Tenants, and responses of these, may be missing.
      <//>
      <${Table}
        label="Tenants to notify"
        rows=${[...parties.values()]}
        columns=${columns}
        sortBy="Tenant"
        search=${(party) => party.name}
      />
    <//>
  `;
}

function Matrix({ flows }) {
  const side = (role) => largest(flows, role, "responses", MATRIX_SIDE).sort();
  const [sources, recipients] = [side("source"), side("recipient")];
  const shown = flows.filter((flow) => sources.includes(flow.source) && recipients.includes(flow.recipient));
  const most = Math.max(...shown.map((flow) => flow.responses));
  function cell(source, recipient) {
    const count = shown.find((flow) => flow.source === source && flow.recipient === recipient)?.responses;
    return html`<td style=${{ "--heat": count ? count / most : 0 }}>${number(count)}</td>`;
  }
  const row = (source) => html`
    <tr>
      <th scope="row" title=${source}>${tenant(source)}</th>
      ${recipients.map((name) => cell(source, name))}
    </tr>
  `;
  return html`
    <div class="scroll" tabindex="0" role="group" aria-label="Who received whose data">
      <table class="matrix">
        <thead>
          <tr>
            <th scope="col">Data of ↓ reached →</th>
            ${recipients.map((name) => html`<th scope="col" title=${name}>${tenant(name)}</th>`)}
          </tr>
        </thead>
        <tbody>${sources.map(row)}</tbody>
      </table>
    </div>
    ${
      shown.length < flows.length &&
      html`<p class="muted">These are the tenants with the most. The tables below have all.</p>`
    }
  `;
}

function Affected({ answer, question }) {
  const columns = [
    { title: "Response", show: (row) => responseLink(row.request_id) },
    fieldColumn("Started (UTC)", "started_at", time),
    fieldColumn("Recipient", "tenant", tenant),
    {
      title: "Data of",
      show: (row) => html`<span class="row">${row.source_tenants.map(tenant)}</span>`,
    },
    answer.boots.some((boot) => Object.keys(boot.models).length > 1) && fieldColumn("Model", "model", typed),
    numberColumn("Prompt tokens", "prompt_tokens"),
    numberColumn("Delivered", "delivered_tokens", delivered),
  ];
  const search = (row) => [row.request_id, row.tenant, row.model, ...row.source_tenants].join(" ");
  return html`
    <${TableCard}
      title="Affected responses"
      actions=${html`<${Exports} route=${ROUTE} question=${question} name="affected" />`}
      rows=${answer.responses}
      columns=${columns}
      search=${search}
      empty="The log shows no response that carried another tenant's data."
    />
  `;
}
