// A tenant's LoRA adapters, with the buttons that add and remove them.

import { useAnswer } from "../core/answers.js";
import { post, upload } from "../core/api.js";
import { html } from "../core/html.js";
import { withQuery } from "../core/router.js";
import { Action, Confirm } from "./dialog.js";
import { Field, Files } from "./form.js";
import { Card, Loaded } from "./layout.js";
import { fieldColumn, numberColumn, Table } from "./table.js";
import { code, time, typed } from "./values.js";

const ROUTE = "/admin/adapters";

const Add = ({ tenant }) => html`
  <${Action}
    text="Add adapter"
    title="Add an adapter"
    initial=${{ name: "", model: "", files: [] }}
    onSubmit=${({ files, ...values }) => upload(withQuery(ROUTE, { tenant, ...values }), files)}
  >
    <${Field} name="name" label="Name" hint="Requests give it as their model. It replaces one of that name." required />
    <${Files} name="files" label="Files" hint="PEFT's adapter_config.json and adapter_model.safetensors." />
    <${Field} name="model" label="Base model" hint="Needed only if it fits several." />
  <//>
`;

const Remove = ({ tenant, name }) => html`
  <${Confirm} text="Remove" name=${name} onSubmit=${() => post(`${ROUTE}/remove`, { tenant, name })}>
    <p>New requests can no longer name it, and its copy here is deleted.</p>
  <//>
`;

const COLUMNS = [
  fieldColumn("Name", "name", typed),
  fieldColumn("Base model", "model", (model) => typed(model) ?? "not served"),
  numberColumn("Rank", "rank"),
  fieldColumn("Digest", "digest", (digest) => html`<span title=${digest}>${code(digest.slice(0, 16))}</span>`),
  fieldColumn("Added (UTC)", "added_at", time),
  { title: "Actions", show: (adapter) => html`<${Remove} ...${adapter} />` },
];

export function Adapters({ title, tenant, isClosed }) {
  const answer = useAnswer(withQuery(ROUTE, { tenant }), { every: 3 });
  const table = ({ adapters }) => html`
    <${Table}
      label="Adapters"
      rows=${adapters}
      columns=${COLUMNS}
      rowKey=${(adapter) => adapter.name}
      search=${(adapter) => `${adapter.name} ${adapter.digest}`}
      empty="There are no adapters."
    />
  `;
  return html`
    <${Card} title=${title} actions=${!isClosed && html`<${Add} tenant=${tenant} />`}>
      <${Loaded} answer=${answer}>${table}<//>
    <//>
  `;
}
