// Finds responses by what a customer can tell: a tenant, a rough time, an end user, a key or a trace.

import { Exports, Finding, pinned } from "../components/evidence.js";
import { Checkbox, Choice, Field, Form, Submit } from "../components/form.js";
import { Loaded, Notice, Title } from "../components/layout.js";
import { NameFields, Question, questionFrom } from "../components/question.js";
import { fieldColumn, numberColumn, TableCard } from "../components/table.js";
import { responseLink, tenant, time, typed, verdict, VERDICTS } from "../components/values.js";
import { useAnswer } from "../core/answers.js";
import { delivered, nonzero, number } from "../core/format.js";
import { html } from "../core/html.js";
import { go, path, withQuery } from "../core/router.js";

const ROUTE = "/admin/audit/find";
const FIELDS = ["since", "until", "tenant", "model", "user", "key_id", "trace_id", "verdict"];
const MOST_EXPORTED = 1_000_000;

export function Responses({ query }) {
  const question = questionFrom(query, [...FIELDS, "with_readers"]);
  const answer = useAnswer(withQuery(ROUTE, question));
  const verdicts = [["", "any"], ...Object.keys(VERDICTS).map((name) => [name, name])];
  const readers = html`<${Checkbox} name="with_readers">Also the responses that read their data<//>`;
  return html`
    <${Title} text="Responses">
      <${Form} layout="row inline" initial=${{ id: "" }} onSubmit=${({ id }) => go(path`#/response/${id}`)}>
        <${Field} name="id" label="Response id" placeholder="req_…" required />
        <${Submit} text="Open" />
      <//>
    <//>
    <${Question} page="#/responses" question=${question} answer=${answer} verb="Find" options=${readers}>
      <${NameFields} withModel model=${question.model} />
      <${Field} name="user" label="End user" placeholder="the request's user field" />
      <${Field} name="key_id" label="Key id" placeholder="key_…" />
      <${Field} name="trace_id" label="Trace id" placeholder="32 hexadecimal digits" />
      <${Choice} name="verdict" label="Verdict" options=${verdicts} />
    <//>
    <${Loaded} answer=${answer} fields=${FIELDS}>
      ${(data) => html`<${Matches} answer=${data} question=${pinned(question, data.evidence)} />`}
    <//>
  `;
}

function Matches({ answer, question }) {
  const { matches, verdicts, requests, read_by_others } = answer;
  const columns = [
    { title: "Response", show: (row) => responseLink(row.request_id) },
    fieldColumn("Started (UTC)", "started_at", time),
    fieldColumn("Tenant", "tenant", tenant),
    new Set(requests.map((row) => row.model)).size > 1 && fieldColumn("Model", "model", typed),
    fieldColumn("Outcome", "outcome", (outcome) => outcome ?? "not ended"),
    numberColumn("Prompt tokens", "prompt_tokens"),
    numberColumn("Delivered", "delivered_tokens", delivered),
    {
      title: "Verdict",
      show: ({ verdict: name, reached_responses: readers, recheck }) =>
        verdict(name, { readers, isProven: answer.complete, recheck }),
      sort: (row) => Object.keys(VERDICTS).indexOf(row.verdict),
    },
  ];
  const counts = nonzero(verdicts).map(([name, count]) => `${number(count)} ${name}`);
  const leaked = `The data of ${number(read_by_others)} of these requests was read by other responses.`;
  return html`
    <${Notice} when=${read_by_others} tone="bad" lead=${leaked}>A verdict is only of what a response read.<//>
    <${Finding} label="Matching responses" value=${number(matches)} answer=${answer}>${counts.join(", ")}<//>
    <${TableCard}
      title=${requests.length < matches ? `The newest ${number(requests.length)}` : "Newest first"}
      actions=${html`<${Exports} route=${ROUTE} question=${{ ...question, limit: MOST_EXPORTED }} name="responses" />`}
      label="Responses"
      rows=${requests.toReversed()}
      columns=${columns}
      empty="No response in the log matches."
    />
  `;
}
