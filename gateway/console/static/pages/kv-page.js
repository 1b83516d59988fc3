// Who held one page of a worker's pool, and whether it was scrubbed in between.

import { Evidence } from "../components/evidence.js";
import { Card, Loaded, Title } from "../components/layout.js";
import { Table } from "../components/table.js";
import { badge, exactTime, responseLink, tenant } from "../components/values.js";
import { useAnswer } from "../core/answers.js";
import { number } from "../core/format.js";
import { html } from "../core/html.js";
import { path } from "../core/router.js";

const NEIGHBOURS = 9;

function found({ shared, clean_when_taken: clean }) {
  if (shared) return badge("shared");
  if (clean === null) return badge("unknown", "warn");
  return clean ? badge("zeroed", "good") : badge("not scrubbed", "bad");
}

/** With `for` in the query, it shows only the holders around that response. */
export function KvPage({ segments: [worker, page], query: { for: subject } }) {
  const answer = useAnswer(path`/admin/audit/page/${worker}/${page}`);
  const columns = [
    { title: "Tenant", show: (row) => tenant(row.tenant) },
    {
      title: "Response",
      show: (row) => html`${responseLink(row.request_id)} ${row.request_id === subject && badge("this one")}`,
    },
    { title: "Cache group", show: (row) => row.cache_group },
    { title: "Found it", show: found },
    { title: "From (UTC)", show: (row) => exactTime(row.from) },
    { title: "Until", show: (row) => exactTime(row.until) },
    { title: "Scrubbed", show: (row) => (row.lost_at ? badge("lost", "warn") : exactTime(row.scrubbed_at)) },
  ];
  function show(data) {
    const place = data.holders.findIndex((row) => row.request_id === subject);
    const holders =
      place < 0 ? data.holders : data.holders.slice(Math.max(0, place - NEIGHBOURS), place + NEIGHBOURS + 1);
    const all =
      holders.length < data.holders.length &&
      html`<a href=${path`#/page/${worker}/${page}`}>Show all ${number(data.holders.length)}</a>`;
    return html`
      <${Card} title="Who held it" actions=${all}>
        <${Table} label="Holders" rows=${holders} columns=${columns} empty="The log shows nobody holding this page." />
      <//>
      <${Card} title="Evidence"><${Evidence} answer=${data} /><//>
    `;
  }
  return html`
    <${Title} text="${worker} page ${page}" />
    <${Loaded} answer=${answer}>${show}<//>
  `;
}
