// Numbers and times as text.

const plain = new Intl.NumberFormat("en", { maximumFractionDigits: 6 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const priced = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 4 });

export const number = (value) => (value == null ? null : plain.format(value));
export const compact = (value) => (value == null ? null : short.format(value));
export const money = (value) => (value == null ? null : priced.format(value));
export const percent = (share) => `${compact(100 * share)}%`;
export const megabytes = (bytes) => `${number(Math.ceil(bytes / 1e5) / 10)} MB`;
export const seconds = (value) => (value < 1 ? `${Math.round(value * 1000)} ms` : `${compact(value)} s`);
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const ranges = (pairs) => pairs.map(([first, last]) => (first === last ? first : `${first}–${last}`)).join(", ");

/** A response has no count of its delivered tokens while it runs, or if its server died. */
export const delivered = (tokens) => number(tokens) ?? "perhaps some";

/** Always UTC, like the log. */
export const utc = (iso, exact = false) => iso.slice(0, exact ? 23 : 19).replace("T", " ");

export const nonzero = (counts) => Object.entries(counts).filter(([, count]) => count);
export const sum = (counts) => Object.values(counts).reduce((total, count) => total + count, 0);
