// The running server, read every second.

import { Lines } from "../components/charts.js";
import { Card, Empty, Loaded, Notice, Tile, Title } from "../components/layout.js";
import { badge, colour, swatch, tenant, typed } from "../components/values.js";
import { useAnswer } from "../core/answers.js";
import { counted, megabytes, nonzero, number, seconds, sum } from "../core/format.js";
import { html } from "../core/html.js";
import { hasRole, useSession } from "../core/session.js";

const [BLUE, GREEN, AMBER] = ["#3b6fe0", "#1aa179", "#e08a1e"];
const THROUGHPUT = [
  { field: "input", name: "read", colour: BLUE },
  { field: "output", name: "generated", colour: GREEN },
];
const LATENCY = [
  { field: "p50", name: "median of 10 s", colour: BLUE },
  { field: "p95", name: "95th percentile", colour: AMBER },
];

export function Overview() {
  const [status, history] = [useAnswer("/admin/workers", { every: 1 }), useAnswer("/admin/history", { every: 1 })];
  const points = history.data?.seconds ?? [];
  const isLive = !useSession().isSilent && !status.error;
  function chart(label, series, scale) {
    const lines = html`<${Lines} label=${label} points=${points} series=${series} ...${scale} />`;
    return html`<${Card} title=${label}>${points.length ? lines : html`<${Empty}>Collecting…<//>`}<//>`;
  }
  return html`
    <${Title} text="Overview" />
    <${Loaded} answer=${status}>
      ${(data) => html`
        ${data.models.map((model) => html`<${ModelState} ...${model} isLive=${isLive} />`)}
        <div class="columns narrow"><${Tiles} ...${data} latest=${points.at(-1)} /></div>
        <div class="columns">
          ${chart("Tokens a second", THROUGHPUT)}
          ${chart("Time to first token", LATENCY, { format: seconds, least: 0.1 })}
        </div>
        <div class="columns">${data.workers.map((worker) => html`<${Pool} ...${worker} />`)}</div>
      `}
    <//>
  `;
}

function ModelState({ model, window, obstacle, disabled_because, isLive }) {
  const state = !isLive ? ["State unknown", "warn"] : obstacle ? ["Not serving", "bad"] : ["Serving", "good"];
  return html`
    <div class="row">
      <h2>${typed(model)}</h2>
      ${badge(...state)}
      <span class="muted">window of ${number(window)} tokens</span>
    </div>
    <${Notice} when=${obstacle && !disabled_because} tone="bad" lead="It cannot serve.">${obstacle}<//>
  `;
}

function Tiles({ guard_trips, canaries, rechecks, verdicts, log, latest }) {
  const tripped = nonzero(guard_trips);
  const unclean = sum(verdicts) - (verdicts.clean ?? 0);
  const days = log.days_until_full ?? Infinity;
  const forecast = days < 365 && `full in ${counted(Math.floor(days), "day")}`;
  const outlook = forecast || `replay lag ${seconds(log.replay_lag_seconds)}`;
  const size = log.bytes != null && megabytes(log.bytes);
  const mayInvestigate = hasRole(useSession(), "auditor");

  const tile = (label, [value, tone], detail) => html`
    <${Tile} label=${label} value=${value} tone=${tone}>${detail}<//>
  `;
  /** The state of a check that compares one answer with another. */
  const compared = (failed, matched, missed) =>
    failed ? ["Differed", "bad"] : matched ? ["Matching", matched > missed ? "good" : "warn"] : ["None yet", ""];
  return [
    tile("Requests", [number(latest?.running ?? 0)], "running or queued"),
    tripped.length
      ? tile("Guards", [counted(sum(guard_trips), "trip"), "bad"], tripped.map((pair) => pair.join(": ")).join(", "))
      : tile("Guards", ["No trips", "good"], "since the start"),
    tile(
      "Verdicts",
      unclean ? [`${number(unclean)} not clean`, "bad"] : [`${number(verdicts.clean)} clean`, ""],
      html`since the start only${mayInvestigate && html`. <a href="#/incident">See the whole log</a>`}`,
    ),
    tile(
      "Canaries",
      compared(canaries.mismatched, canaries.matched, canaries.unanswered ? Infinity : 0),
      `${number(canaries.matched)} of ${number(sum(canaries))} matched`,
    ),
    tile(
      "Rechecks",
      compared(rechecks.differed, rechecks.matched, rechecks.skipped),
      `${number(rechecks.matched)} of ${number(sum(rechecks))} matched`,
    ),
    log.problem
      ? tile("Audit log", ["Failing", "bad"], log.problem)
      : tile("Audit log", ["Durable", forecast ? "warn" : "good"], [size, outlook].filter(Boolean).join(", ")),
  ];
}

function Pool({ name: worker, model, page_size, pages, runs }) {
  const name = model ? `${worker} of ${model}` : worker;
  const cells = runs.flatMap(([state, owner, count]) => {
    const attributes = {
      class: state,
      title: owner ? `${owner}: ${state}` : state,
      style: owner && { "--owner": colour(owner) },
    };
    return Array.from({ length: count }, () => html`<i ...${attributes} />`);
  });
  const census = nonzero(pages).map(([state, count]) => `${number(count)} ${state}`).join(", ");
  const owners = [...new Set(runs.map(([, owner]) => owner).filter(Boolean))].sort();
  const side = Math.max(6, Math.min(18, Math.floor(Math.sqrt(110_000 / cells.length)) - 2));
  return html`
    <${Card}
      title=${name}
      actions=${html`<span class="muted">${number(sum(pages) * page_size)} tokens. Pages: ${census}</span>`}
    >
      <div class="pages" role="img" aria-label="The pages of ${name}: ${census}" style=${{ "--cell": `${side}px` }}>
        ${cells}
      </div>
      <div class="row legend">
        ${owners.map(tenant)} ${swatch("var(--line)", "free, zeroed")}
        ${pages.cached > 0 && html`<span>Pale pages are cached.</span>`}
        ${cells.length < sum(pages) && html`<span>This is a sample of the pool.</span>`}
      </div>
    <//>
  `;
}
