// Charts over time, in SVG. Times are in milliseconds.

import { useLayoutEffect, useRef, useState } from "preact/hooks";

import { compact, number, sum, utc } from "../core/format.js";
import { html } from "../core/html.js";
import { colour, swatch } from "./values.js";

const [HEIGHT, LEFT, TOP, BOTTOM] = [190, 50, 10, 168];
export const DAY = 86_400_000;
const [WIDEST_BAR, MOST_BARS, MOST_COLOURS] = [60, 31, 8];

/** The least of 1, 2, 4, 10, 20, ... that is at least `value`. */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 10].find((step) => step * power >= value);
}

/** The axes and the legend. It is drawn at its real width, so that its labels stay readable on a phone. */
function Frame({ label, from, to, highest, format = compact, series, children: draw }) {
  const [box, [width, setWidth]] = [useRef(), useState(300)];
  useLayoutEffect(() => {
    const observer = new ResizeObserver(([{ contentRect }]) => setWidth(contentRect.width));
    observer.observe(box.current);
    return () => observer.disconnect();
  }, []);

  const top = ceiling(highest);
  const x = (time) => LEFT + ((time - from) / (to - from)) * (width - LEFT);
  const y = (value) => BOTTOM - (value / top) * (BOTTOM - TOP);
  const shownPart = from % DAY === 0 && to % DAY === 0 ? [0, 10] : to - from > DAY ? [5, 16] : [11, 19];
  const level = (value) => html`
    <line class="grid" x1=${LEFT} x2=${width} y1=${y(value)} y2=${y(value)} />
    <text x=${LEFT - 6} y=${y(value) + 4} text-anchor="end">${format(value)}</text>
  `;
  function tick(anchor, index) {
    const time = from + ((to - from) * index) / 2;
    const text = utc(new Date(time).toISOString()).slice(...shownPart);
    return html`<text x=${x(time)} y=${HEIGHT - 4} text-anchor=${anchor}>${text}</text>`;
  }
  return html`
    <div ref=${box}>
      <svg class="chart" height=${HEIGHT} role="img" aria-label=${label}>
        ${[0, top / 2, top].map(level)} ${["start", "middle", "end"].map(tick)} ${draw(x, y)}
      </svg>
    </div>
    <div class="row legend">${series.map(({ colour, name }) => swatch(colour, name))}</div>
  `;
}

/** Each series names a field of the points. A null leaves a gap. */
export function Lines({ points, series, least = 10, ...frame }) {
  const to = points.at(-1).time;
  const from = Math.min(points[0].time, to - 60_000);
  const highest = Math.max(least, ...points.flatMap((point) => series.map(({ field }) => point[field])));
  const draw = (x, y) =>
    series.map(({ field, colour }) => {
      const steps = points.map((point, index) => {
        if (point[field] == null) return "";
        return `${points[index - 1]?.[field] == null ? "M" : "L"}${x(point.time)} ${y(point[field])}h0`;
      });
      return html`<path class="line" stroke=${colour} d=${steps.join("")} />`;
    });
  return html`<${Frame} from=${from} to=${to} highest=${highest} series=${series} ...${frame}>${draw}<//>`;
}

/** The names with the largest totals, largest first. `name` and `amount` say which fields of an item hold those. */
export function largest(items, name, amount, count) {
  const totals = new Map();
  for (const item of items) totals.set(item[name], (totals.get(item[name]) ?? 0) + item[amount]);
  return [...totals.keys()].sort((a, b) => totals.get(b) - totals.get(a)).slice(0, count);
}

/** Stacks events, each `{ name, time, amount }`, by name. A bar is a whole number of `unit`s wide. */
export function Bars({ label, events, unit = 1000 }) {
  const names = largest(events, "name", "amount", MOST_COLOURS + 1);
  const series = names.map((name, index) =>
    index < MOST_COLOURS ? { name, colour: colour(name) } : { name: "all others", colour: "var(--muted)" },
  );
  const times = events.map(({ time }) => time).sort((a, b) => a - b);
  const step = Math.ceil((times.at(-1) - times[0] + 1) / MOST_BARS / unit) * unit;
  const from = Math.floor(times[0] / unit) * unit;
  const count = Math.floor((times.at(-1) - from) / step) + 1;
  const bars = Array.from({ length: count }, () => series.map(() => 0));
  for (const { name, time, amount } of events) {
    bars[Math.floor((time - from) / step)][names.includes(name) ? names.indexOf(name) : MOST_COLOURS] += amount;
  }
  const draw = (x, y) =>
    bars.map((amounts, bar) =>
      amounts.map((amount, index) => {
        const size = { width: Math.min(WIDEST_BAR, x(step) - x(0) - 2), height: y(0) - y(amount) };
        const place = { x: x(from + (bar + 0.5) * step) - size.width / 2, y: y(sum(amounts.slice(0, index + 1))) };
        const { colour, name } = series[index];
        if (!amount) return null;
        return html`<rect ...${place} ...${size} fill=${colour}><title>${name}: ${number(amount)}</title></rect>`;
      }),
    );
  const highest = Math.max(2, ...bars.map(sum));
  return html`
    <${Frame} label=${label} from=${from} to=${from + count * step} highest=${highest} series=${series}>${draw}<//>
  `;
}
