// The admin routes. The key lasts as long as the tab, and goes nowhere but to this server.

const STORE = "tenure-admin-key";

export const key = {
  get: () => sessionStorage.getItem(STORE),
  set: (value) => sessionStorage.setItem(STORE, value),
  forget: () => sessionStorage.removeItem(STORE),
};

/** A tag for paths: whatever is put in one stays a single segment or value. */
export const path = (parts, ...values) => String.raw(parts, ...values.map((value) => encodeURIComponent(value ?? "")));

export async function send(method, url, body) {
  const headers = { authorization: `Bearer ${encodeURI(key.get())}` };
  const response = await fetch(url, { method, headers, body: body && JSON.stringify(body) }).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ?? `The server answered with status ${response.status}.`;
  if (response.status === 401) dispatchEvent(new CustomEvent("refused", { detail: message }));
  throw new Error(message);
}

export const call = async (method, url, body) => (await send(method, url, body)).json();
export const get = (url) => call("GET", url);

export async function download(url, name) {
  const href = URL.createObjectURL(await (await send("GET", url)).blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  URL.revokeObjectURL(href);
}
