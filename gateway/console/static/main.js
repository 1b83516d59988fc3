// Signing in, and moving between pages.

import { get, key } from "./api.js";
import { badge, empty, field, h, notice, replace } from "./dom.js";
import { incident } from "./incident.js";
import { overview } from "./overview.js";
import { page, response } from "./response.js";
import { tenant, tenants } from "./tenants.js";

const ROLES = ["monitor", "auditor", "operator"];
const TABS = {
  overview: { title: "Overview", role: "monitor", needsServer: true, views: { overview } },
  incident: { title: "Incident", role: "auditor", views: { incident, response, page } },
  tenants: { title: "Tenants", role: "operator", needsServer: true, views: { tenants, tenant } },
};

const [main, nav, corner] = ["main", "nav", "#session"].map((selector) => document.querySelector(selector));
let session = null;
let leaving = new AbortController();

const allowed = (tab) =>
  ROLES.indexOf(session.role) >= ROLES.indexOf(tab.role) && !(tab.needsServer && session.stored_log);

async function show({ quietly = false } = {}) {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  const open = Object.keys(TABS).filter((name) => allowed(TABS[name]));
  const [route, query] = location.hash.slice(2).split("?");
  const [given, ...words] = route.split("/");
  const name = given || open[0];
  const tab = Object.values(TABS).find(({ views }) => Object.hasOwn(views, name));
  const link = (id) => h("a", { href: `#/${id}`, "aria-current": TABS[id] === tab && "page" }, TABS[id].title);
  replace(nav, open.map(link));
  document.title = tab ? `${tab.title} · Tenure` : "Tenure";

  const focused = document.activeElement.id;
  if (!quietly) replace(main, empty("Loading…"));
  let content;
  try {
    if (!tab) throw new Error("There is no such page.");
    if (tab.needsServer && session.stored_log) throw new Error("It needs a running server, and this is a stored log.");
    if (!allowed(tab)) throw new Error(`It needs the ${tab.role} role, and your key has ${session.role}.`);
    const context = { query: new URLSearchParams(query), signal, refresh: () => show({ quietly: true }) };
    content = await tab.views[name](context, ...words.map(decodeURIComponent));
  } catch (error) {
    content = [
      notice("bad", "This page cannot be shown.", error.message),
      h("p", h("button", { onclick: () => show() }, "Try again")),
    ];
  }
  if (signal.aborted) return;
  replace(main, h(".stack", content));
  (document.getElementById(focused) ?? main).focus({ preventScroll: true });
}

function signOut(problem) {
  leaving.abort();
  key.forget();
  session = null;
  [nav, corner].forEach((part) => replace(part));
  function onsubmit(event) {
    event.preventDefault();
    key.set(event.target.elements.key.value.trim());
    signIn();
  }
  const form = h(
    "form.card.stack.sign-in",
    { onsubmit },
    h("h1", "Sign in"),
    problem && notice("bad", "Not signed in.", problem),
    field("Admin key", { name: "key", type: "password", required: true }),
    h("button.primary", "Sign in"),
    h("p.muted", h("code", "tenure admins create NAME --role operator"), " makes a key."),
  );
  replace(main, form);
  form.elements.key.focus();
}

async function signIn() {
  try {
    session = await get("/admin/session");
  } catch (error) {
    return signOut(error.message);
  }
  replace(
    corner,
    h("bdi.muted", session.name),
    badge(session.role),
    h("button", { onclick: () => signOut() }, "Sign out"),
  );
  show();
}

function route() {
  if (location.hash.startsWith("#key=")) {
    key.set(location.hash.slice(5));
    history.replaceState(null, "", location.pathname);
    session = null;
  }
  if (session) show();
  else if (key.get()) signIn();
  else signOut();
}

addEventListener("hashchange", route);
addEventListener("refused", ({ detail }) => signOut(detail));
route();
