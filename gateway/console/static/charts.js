// Charts over time, in SVG.

import { h, svg } from "./dom.js";
import { compact, swatch } from "./format.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [560, 190, 50, 550, 10, 168];
const DAY = 86_400_000;

/** The least of 1, 2, 4, 10, 20, ... that is at least `value`. */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 10].find((step) => step * power >= value);
}

function frame({ label, from, to, highest, show, series }, draw) {
  const top = ceiling(highest);
  const x = (time) => LEFT + ((time - from) / (to - from)) * (RIGHT - LEFT);
  const y = (value) => BOTTOM - (value / top) * (BOTTOM - TOP);
  const stamp = (time) =>
    new Date(time)
      .toISOString()
      .slice(...(to - from > DAY ? [5, 16] : [11, 19]))
      .replace("T", " ");
  const levels = [0, top / 2, top].map((value) => [
    svg("line", { class: "grid", x1: LEFT, x2: RIGHT, y1: y(value), y2: y(value) }),
    svg("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, show(value)),
  ]);
  const times = ["start", "middle", "end"].map((anchor, index) => {
    const time = from + ((to - from) * index) / 2;
    return svg("text", { x: x(time), y: HEIGHT - 4, "text-anchor": anchor }, stamp(time));
  });
  const attributes = { class: "chart", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label };
  return [
    svg("svg", attributes, levels, times, draw(x, y)),
    h(
      ".row.legend",
      series.map(({ colour, name }) => swatch(colour, name)),
    ),
  ];
}

/** Each series names a field of the points. A null leaves a gap. */
export function lines(label, points, series, { show = compact, least = 10 } = {}) {
  const to = points.at(-1).time;
  const from = Math.min(points[0].time, to - 60_000);
  const highest = Math.max(least, ...points.flatMap((point) => series.map(({ field }) => point[field])));
  return frame({ label, from, to, highest, show, series }, (x, y) =>
    series.map(({ field, colour }) => {
      const steps = points.map((point, index) => {
        if (point[field] == null) return "";
        return `${points[index - 1]?.[field] == null ? "M" : "L"}${x(point.time)} ${y(point[field])}h0`;
      });
      return svg("path", { class: "line", stroke: colour, d: steps.join("") });
    }),
  );
}

/** Each series has the times of its events. */
export function bars(label, series) {
  const all = series.flatMap(({ times }) => times).sort((a, b) => a - b);
  const width = Math.ceil((all.at(-1) - all[0] + 1) / 30_000) * 1000;
  const from = Math.floor(all[0] / width) * width;
  const count = Math.max(10, Math.floor((all.at(-1) - from) / width) + 1);
  const bins = Array.from({ length: count }, () => series.map(() => 0));
  series.forEach(({ times }, index) => times.forEach((time) => bins[Math.floor((time - from) / width)][index]++));
  const sum = (counts) => counts.reduce((a, b) => a + b, 0);
  const highest = Math.max(2, ...bins.map(sum));
  return frame({ label, from, to: from + count * width, highest, show: compact, series }, (x, y) =>
    bins.map((counts, bin) =>
      counts.map((amount, index) => {
        const top = y(sum(counts.slice(0, index + 1)));
        const place = {
          x: x(from + bin * width) + 1,
          y: top,
          width: (RIGHT - LEFT) / count - 2,
          height: y(0) - y(amount),
        };
        const { colour, name } = series[index];
        return amount > 0 && svg("rect", { ...place, fill: colour }, svg("title", `${name}: ${amount}`));
      }),
    ),
  );
}
