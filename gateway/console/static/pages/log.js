// The audit log itself: verifying and preserving it, its witnesses, its archive and holds, and SQL.

import { useState } from "preact/hooks";

import { Action, Confirm, Task } from "../components/dialog.js";
import { Evidence } from "../components/evidence.js";
import { Field, Form, Submit } from "../components/form.js";
import { Card, Loaded, Notice, Title } from "../components/layout.js";
import { TimeField } from "../components/question.js";
import { fieldColumn, forgetViews, numberColumn, Table } from "../components/table.js";
import { badge, code, time, typed } from "../components/values.js";
import { useAnswer } from "../core/answers.js";
import { download, get, post } from "../core/api.js";
import { counted, megabytes } from "../core/format.js";
import { html } from "../core/html.js";
import { mayChange, useSession } from "../core/session.js";

const ADMIN_ACTIONS = `SELECT time, actor, action, subject, detail FROM admin_actions
WHERE action <> 'forensic_query' ORDER BY seq DESC LIMIT 100`;
const MOST_SHOWN = 1000;

export const Log = () => html`
  <${Title} text="Audit log" />
  <${Preserve} />
  ${!useSession().stored_log && html`<${Witnesses} />`}
  <${Archive} />
  <${Holds} />
  <${Sql} />
`;

function Preserve() {
  const [result, setResult] = useState(null);
  async function verify() {
    setResult(null);
    setResult(await get("/admin/audit/verify"));
  }
  const actions = html`
    <${Task} run=${verify}>Verify the log<//>
    <${Task} run=${() => download("/admin/audit/snapshot", "evidence.tar")}>Download a snapshot<//>
  `;
  const outcome = ({ ok, records, problems, evidence }) => html`
    <${Notice}
      tone=${ok ? "good" : "bad"}
      lead=${ok ? `${counted(records, "record")} verify.` : "The log does not verify."}
    />
    <${Evidence} answer=${{ complete: ok, evidence: { ...evidence, problems } }} />
  `;
  return html`
    <${Card} title="Verify and preserve" actions=${actions}>
      <p class="muted">
        Verifying checks every link, archive file, checkpoint and stored verdict. A snapshot is a consistent copy of the
        evidence, without any secret. Once it is unpacked, every ${code("tenure audit")} command opens it.
      </p>
      ${result && outcome(result)}
    <//>
  `;
}

function Witnesses() {
  const answer = useAnswer("/admin/workers", { every: 3 });
  const columns = [
    fieldColumn("Witness", "name", code),
    fieldColumn("Last cosigned, by its clock (UTC)", "cosigned_at", time),
    fieldColumn("State", "problem", (problem) => (problem ? badge("failing", "bad") : badge("good", "good"))),
    { title: "Problem", show: ({ problem }) => problem },
  ];
  const show = ({ log, witnesses }) => html`
    <${Notice} when=${log.forked} tone="bad" lead="The log was forked or rolled back.">
      A witness holds signed proof of that. Verify the log to see which time is not covered.
    <//>
    <${Notice} when=${Boolean(log.tree_problem)} tone="bad" lead="Some responses get no proof.">${log.tree_problem}<//>
    <${Table}
      label="Witnesses"
      rows=${witnesses}
      columns=${columns}
      empty="There are no witnesses, so nobody outside could notice a fork or a rollback."
    />
  `;
  return html`<${Card} title="Witnesses"><${Loaded} answer=${answer}>${show}<//><//>`;
}

function Archive() {
  const answer = useAnswer("/admin/audit/segments", { every: 30 });
  const columns = [
    fieldColumn("Segment", "segment", code),
    fieldColumn("From (UTC)", "from", time),
    fieldColumn("Through", "through", time),
    numberColumn("Page events", "page_events"),
    numberColumn("Size", "bytes", megabytes),
    fieldColumn("State", "expired", (expired) => (expired ? badge("expired", "warn") : badge("archived"))),
  ];
  const place = (archive) => html`
    <p class="muted">The files are in ${code(archive)}. Expired time can never be cleared.</p>
  `;
  const show = ({ archive, segments }) => html`
    ${segments.length > 0 && place(archive)}
    <${Table}
      label="Segments"
      rows=${segments.toReversed()}
      columns=${columns}
      empty="Nothing is archived. The whole log is in the database."
    />
  `;
  return html`<${Card} title="Archive"><${Loaded} answer=${answer}>${show}<//><//>`;
}

function Holds() {
  const answer = useAnswer("/admin/audit/holds", { every: 10 });
  const isOperator = mayChange(useSession());
  const initial = { name: "", since: "", until: "", reason: "" };
  const place = html`
    <${Action}
      text="Place a hold"
      title="A new legal hold"
      initial=${initial}
      route="/admin/audit/holds"
    >
      <p>Until it is released, no part of its period expires, and no tenant is erased.</p>
      <${Field} name="name" label="Name" required />
      <div class="fields">
        <${TimeField} name="since" label="From (UTC)" placeholder="the start of the log" />
        <${TimeField} name="until" label="Until (UTC)" placeholder="no end" />
      </div>
      <${Field} name="reason" label="Reason" hint="It stays in the audit log for good." />
    <//>
  `;
  const release = ({ name }) => html`
    <${Confirm} text="Release" name=${name} onSubmit=${() => post("/admin/audit/holds/release", { name })}>
      <p>Segments that only this hold was keeping may then expire, for good.</p>
    <//>
  `;
  const columns = [
    fieldColumn("Name", "name", typed),
    { title: "From (UTC)", show: (hold) => time(hold.since) ?? "the start" },
    { title: "Until", show: (hold) => time(hold.until) ?? "no end" },
    { title: "Reason", show: (hold) => typed(hold.reason || null) },
    fieldColumn("Placed", "placed_at", time),
    isOperator && { title: "Actions", show: release },
  ];
  const show = ({ holds }) => html`
    <${Table}
      label="Holds"
      rows=${holds}
      columns=${columns}
      rowKey=${(hold) => hold.name}
      empty="There are no holds."
    />
  `;
  return html`<${Card} title="Legal holds" actions=${isOperator && place}><${Loaded} answer=${answer}>${show}<//><//>`;
}

function Sql() {
  const [result, setResult] = useState(null);
  async function run({ query }) {
    setResult(null);
    forgetViews();
    const answer = await post("/admin/audit/sql", { query, limit: MOST_SHOWN }).catch((error) => {
      throw Object.assign(error, { param: error.status === 400 && "query" });
    });
    setResult({ query, ...answer });
  }
  const rows = ({ columns, rows, truncated }) => html`
    <${Notice} when=${truncated} tone="warn" lead="There are more rows.">
      Only the first ${counted(rows.length, "row")} are shown.
    <//>
    <${Table}
      label="Rows"
      rows=${rows}
      columns=${columns.map((name) => fieldColumn(name, name, typed))}
      empty="The query found no rows."
    />
    <${Evidence} answer=${result} />
  `;
  const save = () => download("/admin/audit/sql", "rows.csv", { query: result.query, format: "csv" });
  return html`
    <${Card}
      title="SQL"
      actions=${result && html`<${Task} run=${save}>Export CSV<//>`}
    >
      <${Form} initial=${{ query: ADMIN_ACTIONS }} onSubmit=${run}>
        <${Field}
          name="query"
          label="Query"
          rows="4"
          required
          hint="It can read the views responses, exposures, page_events and admin_actions."
        />
        <${Submit} text="Run" />
      <//>
      ${result && rows(result)}
    <//>
  `;
}
