// The served models with their workers, a cluster's roster, and the adapters that every tenant can use.

import { Adapters } from "../components/adapters.js";
import { Action, Confirm } from "../components/dialog.js";
import { Choice, Field } from "../components/form.js";
import { Card, Facts, Loaded, Title } from "../components/layout.js";
import { fieldColumn, numberColumn, Table } from "../components/table.js";
import { badge, code, tenant, typed } from "../components/values.js";
import { useAnswer } from "../core/answers.js";
import { number, percent, sum } from "../core/format.js";
import { html } from "../core/html.js";
import { path } from "../core/router.js";
import { mayChange, useSession } from "../core/session.js";

const KINDS = { generate: "Chat", embed: "Embedding", rerank: "Reranking" };

export function Models() {
  const models = useAnswer("/admin/models", { every: 3 });
  const workers = useAnswer("/admin/workers", { every: 3 }).data?.workers ?? [];
  const isOperator = mayChange(useSession());
  const roster = useAnswer(isOperator && "/admin/roster", { every: 3 }).data?.workers ?? [];
  // A worker names its model only if the server has several.
  const workersOf = (name) => workers.filter((worker) => (worker.model ?? name) === name);
  return html`
    <${Title} text="Models" />
    <${Loaded} answer=${models}>
      ${(data) => html`
        ${data.models.map((model) => html`<${Model} ...${model} workers=${workersOf(model.model)} />`)}
        ${roster.length > 0 && html`<${Roster} roster=${roster} />`}
        ${isOperator && html`<${Adapters} title="Adapters for every tenant" tenant="_all" />`}
      `}
    <//>
  `;
}

function Model({ model, enabled, task, aliases, window, fingerprint, ranks, recheck_share, workers }) {
  const facts = {
    Kind: KINDS[task],
    Aliases: typed(aliases.join(", ") || null),
    Window: `${number(window)} tokens`,
    Ranks: Object.entries(ranks)
      .map(([pool, count]) => `${count} for ${pool}`)
      .join(", "),
    Rechecks: recheck_share ? `${percent(recheck_share)} of responses are computed again` : "off",
    Fingerprint: code(fingerprint),
  };
  const inUse = ({ pages }) => 1 - (pages.free ?? 0) / sum(pages);
  const columns = [
    fieldColumn("Worker", "name", code),
    { title: "Pool tokens", numeric: true, show: (worker) => number(sum(worker.pages) * worker.page_size) },
    { title: "In use or cached", numeric: true, show: (worker) => percent(inUse(worker)), sort: inUse },
    { title: "Quarantined pages", numeric: true, show: (worker) => number(worker.pages.quarantined ?? 0) },
    {
      title: "Drafts kept",
      numeric: true,
      show: ({ drafted, drafts_kept }) => (drafted ? percent(drafts_kept / drafted) : null),
    },
  ];
  return html`
    <${Card} title=${typed(model)} actions=${enabled ? badge("enabled", "good") : badge("disabled", "bad")}>
      <${Facts} pairs=${facts} />
      <${Table} label="Workers of ${model}" rows=${workers} columns=${columns} empty="It has no workers." />
    <//>
  `;
}

function Roster({ roster }) {
  const drain = ({ name }) => html`
    <${Confirm} text="Drain" name=${name} route=${path`/admin/roster/${name}/drain`}>
      <p>It finishes its requests, takes no more, and then stops.</p>
    <//>
  `;
  const tones = { started: "good", refused: "bad" };
  const columns = [
    fieldColumn("Worker", "name", code),
    {
      title: "State",
      show: ({ state, problem }) => html`${badge(state, tones[state] ?? "warn")} ${problem}`,
    },
    fieldColumn("Cell", "cell", typed),
    fieldColumn("Model", "model", typed),
    fieldColumn("Dedicated to", "tenant", tenant),
    fieldColumn("Host", "host", typed),
    fieldColumn("Processor", "processor", typed),
    fieldColumn("Instruction set", "instruction_set", code),
    numberColumn("Ranks", "ranks"),
    numberColumn("Pool tokens", "pool_tokens"),
    { title: "Actions", show: (worker) => (worker.state === "draining" ? null : drain(worker)) },
  ];
  const known = (field) => [...new Set(roster.map((worker) => worker[field]).filter(Boolean))];
  const [cells, models] = [known("cell"), known("model")];
  const choice = (name, label, values) =>
    values.length > 1 &&
    html`<${Choice} name=${name} label=${label} options=${values.map((value) => [value, value])} />`;
  const initial = { pool: "decode", cell: cells[0] ?? "", model: models[0] ?? "", tenant: "", pool_tokens: "" };
  const add = html`
    <${Action} text="Add worker" title="A new worker" initial=${initial} route="/admin/roster">
      ${choice("pool", "Pool", ["prefill", "decode"])} ${choice("cell", "Cell", cells)}
      ${choice("model", "Model", models)}
      <${Field} name="tenant" label="Dedicated to the tenant" placeholder="shared by all" />
      <${Field} name="pool_tokens" label="Pool tokens" placeholder="as the others" inputmode="numeric" />
    <//>
  `;
  return html`
    <${Card} title="The cluster's workers" actions=${add}>
      <${Table} label="Roster" rows=${roster} columns=${columns} rowKey=${(worker) => worker.name} />
    <//>
  `;
}
