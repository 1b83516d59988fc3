// What an answer rests on: the period as the server understood it, and how much of that the evidence covers.

import { download } from "../core/api.js";
import { counted } from "../core/format.js";
import { html } from "../core/html.js";
import { withQuery } from "../core/router.js";
import { Task } from "./dialog.js";
import { Facts, Notice } from "./layout.js";
import { badge, code, exactTime } from "./values.js";

/** `start` and `end` are the words for a bound that was left out. */
export const period = ({ since, until }, start = "the start of the log", end = "the end of the evidence") => html`
  From ${since ? exactTime(since) : start} to ${until ? exactTime(until) : end}
`;

/** Turns "24h" into the moment that it meant, so that a link or a download is of the period that is on the screen. */
export const pinned = (question, { since, until }) => ({ ...question, since, until });

/** An answer's main figure, with its period and its evidence beside it. */
export function Finding({ label, value, tone = "", answer, children }) {
  const { evidence } = answer;
  return html`
    <section class="card finding" aria-label=${label}>
      <div class="tile ${tone}">
        <span class="muted">${label}</span>
        <strong>${value}</strong>
        <div class="muted">${children}</div>
      </div>
      <${Facts} pairs=${{ "Period asked (UTC)": period(evidence), ...coverage(answer) }} />
    </section>
    <${Doubts} evidence=${evidence} />
  `;
}

/** The evidence of an answer that is not about a period. */
export const Evidence = ({ answer }) => html`
  <${Facts} pairs=${coverage(answer)} />
  <${Doubts} evidence=${answer.evidence} />
`;

function coverage({ complete, evidence: { covers, uncovered, as_of, log, database, witnessed } }) {
  const state = !complete ? ["Incomplete", "bad"] : uncovered.length ? ["Partial", "warn"] : ["Complete", "good"];
  const reach = covers.through
    ? html`From ${exactTime(covers.from)} through ${exactTime(covers.through)}`
    : "Nothing is signed.";
  return {
    "Evidence covers": html`${reach} ${badge(...state)}`,
    Witnessed: vouching(witnessed),
    ...(as_of && { Answered: exactTime(as_of) }),
    Log: database ? html`${code(log)} in ${code(database)}` : code(log),
  };
}

function vouching({ witnesses }) {
  const one = ({ name, through, cosigned_at }) => html`
    <div>
      ${code(name)} ${through ? html`through ${exactTime(through)}, cosigned at ${exactTime(cosigned_at)}` : "not yet"}
    </div>
  `;
  return witnesses.length ? witnesses.map(one) : "By nobody.";
}

function Doubts({ evidence: { uncovered, problems = [], caveats = [] } }) {
  const gap = (gap) => html`
    <${Notice} tone="warn" lead="Not covered, so nobody is cleared.">
      ${period(gap, "any earlier time", "any later time")}: ${gap.reason}
    <//>
  `;
  const mayMiss = uncovered.some((gap) => gap.responses_may_be_missing);
  const details = html`
    <details>
      <summary>${counted(problems.length, "problem")} in the log</summary>
      <ul>${problems.map((problem) => html`<li>${problem}</li>`)}</ul>
    </details>
  `;
  return html`
    <${Notice} when=${mayMiss} tone="bad" lead="The evidence is not complete, so any count is a lower bound." />
    ${uncovered.map(gap)}
    ${problems.length > 0 && details}
    ${caveats.map((caveat) => html`<${Notice} tone="warn" lead="Note.">${caveat}<//>`)}
  `;
}

/** Buttons that download a question's whole answer. */
export function Exports({ route, question, name }) {
  const run = (format) => download(withQuery(route, { ...question, format }), `${name}.${format}`);
  return ["csv", "json"].map((format) => html`<${Task} run=${() => run(format)}>Export ${format.toUpperCase()}<//>`);
}
