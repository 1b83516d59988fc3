// A table that can be searched, sorted and paged. On a narrow screen, each row becomes a block of labelled lines.

import { useMemo, useState } from "preact/hooks";

import { number } from "../core/format.js";
import { html } from "../core/html.js";
import { Card, Empty } from "./layout.js";

const PAGE_ROWS = 25;
const collator = new Intl.Collator("en", { numeric: true });

/** Ignores case and accents. */
const fold = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();

/** A missing value sorts as the largest, because it stands for "unlimited" or "never". */
function compare(a, b) {
  if (a == null || b == null) return (a == null) - (b == null);
  return typeof a === "number" && typeof b === "number" ? a - b : collator.compare(a, b);
}

/** The search, order and page are kept in the browser's history, so the Back button returns to the same rows. */
function useView(label, sort) {
  const [view, setView] = useState(history.state?.[label] ?? { search: "", sort, page: 0 });
  function change(changes) {
    setView({ ...view, ...changes });
    history.replaceState({ ...history.state, [label]: { ...view, ...changes } }, "");
  }
  return [view, change];
}

/** Makes the next tables start at their first page, in their rows' own order. */
export const forgetViews = () => history.replaceState(null, "");

/** A column of a number that each row has under `field`. */
export const numberColumn = (title, field, format = number) => ({
  title,
  numeric: true,
  show: (row) => format(row[field]),
  sort: (row) => row[field],
});

/** A column of any other value that each row has under `field`. */
export const fieldColumn = (title, field, show) => ({
  title,
  show: (row) => show(row[field]),
  sort: (row) => row[field],
});

/**
 * Each column is `{ title, show, sort, numeric }`, where `show` and `sort` are functions of a row, or is false.
 * `search` gives a row's text for the search box. `rowKey` identifies a row, so that it keeps the focus when it moves.
 * `sortBy` is the title of the column that the rows are first sorted by.
 */
export function Table({ label, rows, columns: listed, empty, search, rowKey, sortBy }) {
  const columns = listed.filter(Boolean);
  const [view, change] = useView(label, sortBy);
  const matching = useMemo(() => {
    const [words, by] = [fold(view.search).split(/\s+/), columns.find(({ title }) => title === view.sort)?.sort];
    const found = rows.filter((row) => !view.search || words.every((word) => fold(search(row)).includes(word)));
    return by ? found.sort((a, b) => compare(by(a), by(b)) * (view.descending ? -1 : 1)) : found;
  }, [rows, view.search, view.sort, view.descending]);
  if (!rows.length) return html`<${Empty}>${empty}<//>`;

  const lastPage = Math.max(0, Math.ceil(matching.length / PAGE_ROWS) - 1);
  const page = Math.min(view.page, lastPage);
  const shown = matching.slice(page * PAGE_ROWS, (page + 1) * PAGE_ROWS);

  function header({ title, sort, numeric }) {
    const isSorted = title === view.sort;
    const onClick = () => change({ sort: title, descending: isSorted ? !view.descending : Boolean(numeric), page: 0 });
    const order = isSorted ? (view.descending ? "descending" : "ascending") : null;
    return html`
      <th scope="col" class=${numeric && "numeric"} aria-sort=${order}>
        ${sort && rows.length > 1 ? html`<button onClick=${onClick}>${title}</button>` : title}
      </th>
    `;
  }
  const cell = ({ title, show, numeric }, row) => html`
    <td class=${numeric && "numeric"} data-label=${title}><div>${show(row)}</div></td>
  `;
  const line = (row) => html`<tr key=${rowKey?.(row)}>${columns.map((column) => cell(column, row))}</tr>`;
  const onInput = ({ target }) => change({ search: target.value, page: 0 });
  const searchLabel = `Search ${label.toLowerCase()}`;
  const searchBox = html`
    <input type="search" aria-label=${searchLabel} placeholder=${searchLabel} value=${view.search} onInput=${onInput} />
  `;

  return html`
    ${search && (rows.length > 5 || view.search) && searchBox}
    <div class="scroll" tabindex="0" role="group" aria-label=${label}>
      <table class="stacking">
        <thead><tr>${columns.map(header)}</tr></thead>
        <tbody>${shown.map(line)}</tbody>
      </table>
    </div>
    ${
      (rows.length > PAGE_ROWS || view.search) &&
      html`<${Pager} page=${page} lastPage=${lastPage} count=${matching.length} onPage=${(page) => change({ page })} />`
    }
  `;
}

/** A card that holds only a table, whose label is the card's title unless it is given one. */
export const TableCard = ({ title, actions, ...table }) => html`
  <${Card} title=${title} actions=${actions}><${Table} label=${title} ...${table} /><//>
`;

function Pager({ page, lastPage, count, onPage }) {
  // A button with the `disabled` attribute would lose the focus when the last page is reached.
  function turn(text, to) {
    const isOff = to === page || to < 0 || to > lastPage;
    return html`<button aria-disabled=${isOff} onClick=${() => isOff || onPage(to)}>${text}</button>`;
  }
  const [first, last] = [page * PAGE_ROWS + 1, Math.min(count, (page + 1) * PAGE_ROWS)];
  return html`
    <div class="row spread pager">
      <span class="muted" role="status">
        ${count ? `${number(first)}–${number(last)} of ${number(count)}` : "Nothing matches the search."}
      </span>
      <div class="row">
        ${turn("First", 0)}${turn("Previous", page - 1)}${turn("Next", page + 1)}${turn("Last", lastPage)}
      </div>
    </div>
  `;
}
