// Elements. Strings only ever become text nodes, so a name cannot become markup.

function fill(element, [first, ...rest]) {
  const hasAttributes = first?.constructor === Object;
  for (const [name, value] of Object.entries(hasAttributes ? first : {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.entries(value).forEach((rule) => element.style.setProperty(...rule));
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...nodes(hasAttributes ? rest : [first, ...rest]));
  return element;
}

const nodes = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

/** `h("a.big", {href}, "text")`. The attributes may be left out. */
export function h(selector, ...content) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes.filter(Boolean));
  return fill(element, content);
}

export const svg = (tag, ...content) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), content);
export const replace = (parent, ...children) => parent.replaceChildren(...nodes(children));

export const empty = (text) => h("p.empty", text);
export const badge = (text, tone = "") => h(`span.badge.${tone}`, text);
export const notice = (tone, lead, ...rest) =>
  h(`p.notice.${tone}`, { role: tone === "bad" ? "alert" : "status" }, h("strong", lead), " ", rest);
export const card = (title, ...content) =>
  h("section.card.stack", typeof title === "string" ? h("h2", title) : title, content);
export const heading = (title, ...beside) => h(".row.spread", h("h2", title), h(".row", beside));
export const tile = (label, value, detail, tone = "") =>
  h(`.card.stack.tile.${tone}`, h("span.muted", label), h("strong", value), h("span.muted", detail));
export const facts = (pairs) =>
  h(
    "dl",
    Object.entries(pairs).map(([name, value]) => [h("dt", name), h("dd", value ?? "–")]),
  );
export const field = (label, attributes) => h("label", label, h("input", { autocomplete: "off", ...attributes }));

const PAGE_ROWS = 20;

/** `columns` maps each title to a function of a row. A title that ends in # is of numbers. */
export function table(rows, columns, ifEmpty) {
  if (!rows.length) return empty(ifEmpty);
  const cell = (tag, title, content) => h(`${tag}.${title.endsWith("#") ? "number" : ""}`, content ?? "–");
  const line = (row) =>
    h(
      "tr",
      Object.entries(columns).map(([title, show]) => cell("td", title, show(row))),
    );
  const body = h("tbody");
  const more = h("button", { onclick: () => grow(10 * PAGE_ROWS) });
  function grow(count) {
    body.append(...rows.slice(body.rows.length, body.rows.length + count).map(line));
    more.textContent = `Show more (${(rows.length - body.rows.length).toLocaleString("en")} left)`;
    more.hidden = body.rows.length === rows.length;
  }
  grow(PAGE_ROWS);
  const head = h(
    "thead",
    h(
      "tr",
      Object.keys(columns).map((title) => cell("th", title, title.replace("#", ""))),
    ),
  );
  return h(".scroll", h("table", head, body), more);
}

/** A modal form. If `submit` throws, it stays open and shows why. Resolves to what `submit` gave, once closed. */
export function dialog(title, content, { action = "Save", danger = false, submit = null } = {}) {
  const problem = h(".stack");
  const confirm = h(`button.${danger ? "danger" : "primary"}`, action);
  const cancel = submit && h("button", { type: "button", onclick: () => box.close() }, "Cancel");
  let result;
  async function onsubmit(event) {
    event.preventDefault();
    confirm.disabled = true;
    try {
      result = await submit?.(Object.fromEntries(new FormData(event.target)));
      box.close();
    } catch (error) {
      replace(problem, notice("bad", "Not done.", error.message));
    }
    confirm.disabled = false;
  }
  const form = h("form.stack", { onsubmit }, h("h2", title), content, problem, h(".row", cancel, confirm));
  const box = h("dialog", { "aria-label": title }, form);
  document.body.append(box);
  box.showModal();
  return new Promise((resolve) => box.addEventListener("close", () => resolve((box.remove(), result))));
}

/** A button whose failure is shown, not lost. */
export const button = (text, act, attributes = {}) =>
  h("button", { type: "button", ...attributes, onclick: () => act().catch(showFailure) }, text);

export const showFailure = (error) => dialog("That did not work", h("p", error.message), { action: "Close" });
