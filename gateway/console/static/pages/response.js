// One response: what happened to its data, what it read, and its history.

import { Evidence } from "../components/evidence.js";
import { Card, Facts, Loaded, Notice, Title } from "../components/layout.js";
import { fieldColumn, numberColumn, Table, TableCard } from "../components/table.js";
import { badge, code, exactTime, responseLink, tenant, typed, verdict, VERDICTS } from "../components/values.js";
import { useAnswer } from "../core/answers.js";
import { counted, delivered, number, ranges } from "../core/format.js";
import { html } from "../core/html.js";
import { path, withQuery } from "../core/router.js";

export function Response({ segments: [id] }) {
  const answer = useAnswer(path`/admin/audit/request/${id}`);
  return html`
    <${Title} text=${code(id)} />
    <${Loaded} answer=${answer}>
      ${(response) => html`
        <${Lead} ...${response} />
        <${Exchanges} ...${response} />
        <div class="columns">
          <${Request} ...${response} />
          <${Server} ...${response} />
        </div>
        <${Card} title="Evidence"><${Evidence} answer=${response} /><//>
        <${History} ...${response} />
      `}
    <//>
  `;
}

/** A verdict is only of what the response read. If its own data reached anyone, that is said first. */
function Lead({ request_id, tenant: owner, verdict: name, recheck, affected, reached, complete }) {
  const foreign = reached.filter((reader) => reader.tenant !== owner);
  const tenants = new Set(foreign.map((reader) => reader.tenant)).size;
  const readers = [
    tenants && `${counted(foreign.length, "response")} of ${counted(tenants, "other tenant")}`,
    reached.length > foreign.length &&
      `${counted(reached.length - foreign.length, "other response")} of its own tenant`,
  ];
  const whom = readers.filter(Boolean).join(", and ");
  const isProven = complete && !reached.length;
  const advice = html`
    <p class="muted">
      If its text still looks like someone else's, settle that with the customer's two bodies:${" "}
      ${code(`tenure reproduce ${request_id} --request request.json --response response.json`)}
    </p>
  `;
  return html`
    <${Notice} when=${reached.length} tone="bad" lead="This request's data reached ${whom}." />
    <${Notice} when=${affected} tone="bad" lead="This response was affected.">
      It was computed from another tenant's data, and some of it was or may have been delivered.
    <//>
    <${Notice} when=${recheck === "differed"} tone="bad" lead="This response differed when it was computed again." />
    <p>
      <span class="muted">What it read:</span>${" "}
      ${verdict(name, { isProven })} ${VERDICTS[name].meaning}${" "}
      ${!complete && "The evidence for it is not complete."}
    </p>
    ${name === "clean" && advice}
  `;
}

function Exchanges({ reached, sources }) {
  const readerColumns = [
    fieldColumn("Tenant", "tenant", tenant),
    { title: "Response", show: (row) => responseLink(row.request_id) },
    { title: "Tokens", show: (row) => ranges(row.source_tokens) },
  ];
  const sourceColumns = [
    fieldColumn("Tenant", "source_tenant", tenant),
    {
      title: "Source",
      show: (row) => (row.source_adapter ? `adapter ${row.source_adapter}` : responseLink(row.source_request_id)),
    },
    { title: "Their tokens", show: (row) => (row.source_adapter ? null : ranges(row.source_tokens)) },
    { title: "How", show: (row) => (row.direct ? "directly" : "through another response") },
    numberColumn("Slots", "slots"),
  ];
  const card = (title, rows, columns) =>
    rows.length > 0 && html`<${TableCard} title=${title} rows=${rows} columns=${columns} />`;
  return [card("Whom its data reached", reached, readerColumns), card("Whose data it read", sources, sourceColumns)];
}

function Request({ tenant: name, outcome, code: errorCode, recheck, ...response }) {
  const find = (field, text) =>
    response[field] && html`<a href=${withQuery("#/responses", { [field]: response[field] })}>${text}</a>`;
  const facts = {
    Tenant: html`${tenant(name)} · <a href=${withQuery("#/notice", { tenant: name })}>its notice</a>`,
    "Started (UTC)": exactTime(response.started_at),
    Ended: exactTime(response.ended_at),
    Outcome: `${outcome ?? "not ended in the log"}${errorCode ? ` (${errorCode})` : ""}`,
    Tokens: `${number(response.prompt_tokens ?? 0)} in, ${delivered(response.delivered_tokens)} delivered`,
    Recheck: recheck ? badge(recheck, recheck === "matched" ? "" : "bad") : "not computed again",
    Adapter: code(response.adapter),
    Key: find("key_id", code(response.key_id)),
    Trace: find("trace_id", code(response.trace_id)),
  };
  return html`<${Card} title="Request"><${Facts} pairs=${facts} /><//>`;
}

function Server({ model, server }) {
  const setup = server?.models[model] ?? server ?? {};
  const { window, settings } = setup;
  const processorOf = ({ processor, instruction_set }) => [processor, instruction_set].filter(Boolean).join(", ");
  const described = ({ worker, pool_tokens }) => {
    const own = server.worker_boots.find((boot) => boot.worker === worker);
    return `${number(pool_tokens)} tokens${own?.processor ? ` on ${processorOf(own)}` : ""}`;
  };
  const ranksOf = (pool) => settings[`${pool}_tensor_parallel`] ?? settings.tensor_parallel ?? 1;
  const pools = setup.task === "generate" ? ["prefill", "decode"] : ["prefill"];
  const facts = {
    Model: typed(model),
    Build: code(server?.build),
    Kernels: code(setup.kernels),
    Processor: processorOf(setup) || null,
    Torch: code(setup.torch),
    Arithmetic: code(setup.arithmetic),
    Window: window && `${number(window)} tokens`,
    Ranks: settings && pools.map((pool) => `${ranksOf(pool)} for ${pool}`).join(", "),
    ...Object.fromEntries((server?.workers ?? []).map((pool) => [pool.worker, described(pool)])),
  };
  return html`<${Card} title="Server"><${Facts} pairs=${facts} /><//>`;
}

function History({ request_id, tenant: owner, pages, timeline }) {
  function writer({ writer, tenant: name, slots, adapter }) {
    const source = adapter ? html`<span>adapter ${adapter.slice(0, 12)}</span>` : name && responseLink(writer);
    const other = source ? [name && tenant(name), source] : badge(writer, "warn");
    const isForeign = name && name !== owner;
    return html`
      <div class="row">
        ${writer === request_id ? html`<span>itself</span>` : other}
        <span class="muted">${counted(slots, "slot")}</span>
        ${isForeign && badge("foreign", "bad")}
      </div>
    `;
  }
  const pageColumns = [
    {
      title: "Page",
      show: ({ worker, page }) => html`
        <a href=${path`#/page/${worker}/${page}?for=${request_id}`}>${worker} page ${page}</a>
      `,
    },
    { title: "Positions", show: (row) => ranges([row.positions]) },
    { title: "Written by", show: (row) => row.written_by.map(writer) },
  ];
  const eventColumns = [
    { title: "Time (UTC)", show: (row) => exactTime(row.time) },
    { title: "Event", show: (row) => row.event },
    { title: "Detail", show: (row) => row.detail || null },
  ];
  return html`
    <${Card} title="Pages that it read">
      <${Table} label="Pages" rows=${pages} columns=${pageColumns} empty="The log shows no page that it read." />
    <//>
    <${TableCard} title="Timeline" rows=${timeline} columns=${eventColumns} />
  `;
}
