// Calls the admin routes. The key goes nowhere but to this server.

import { signedIn, signOut } from "./admin-key.js";

/** `status` is missing if the server did not answer. `param` names the parameter at fault, if there is one. */
export const failure = (message, details) => Object.assign(new Error(message), details);

function noAnswer() {
  throw failure("The server does not answer.");
}

async function send(method, url, { body, headers, signal, key = signedIn.get().key } = {}) {
  headers = { authorization: `Bearer ${encodeURI(key)}`, ...headers };
  const sent = body instanceof FormData ? body : body && JSON.stringify(body);
  const response = await fetch(url, { method, headers, signal, body: sent }).catch(noAnswer);
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ?? `The server answered with status ${response.status}.`;
  if (response.status === 401 && key === signedIn.get().key) signOut(failure(message, { param: "key" }));
  throw failure(message, { status: response.status, param: error?.param });
}

/** Resolves to the response's JSON. If the response has an ETag, that is added as `etag`. */
async function call(method, url, options) {
  const response = await send(method, url, options);
  const [answer, etag] = [await response.json().catch(noAnswer), response.headers.get("etag")];
  return etag ? { ...answer, etag } : answer;
}

/** A form's values as a request's body. An empty field becomes null, which the server takes for its default. */
export const asBody = (values) =>
  Object.fromEntries(Object.entries(values).map(([name, value]) => [name, value === "" ? null : value]));

export const get = (url, options) => call("GET", url, options);
export const post = (url, body) => call("POST", url, { body });

export function upload(url, files) {
  const form = new FormData();
  files.forEach((file) => form.append("files", file));
  return post(url, form);
}

/** The server refuses this with status 412 if the settings are no longer those that came with `etag`. */
export const patch = (url, body, etag) => call("PATCH", url, { body, headers: { "if-match": etag } });

function save(blob, name) {
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download: name }).click();
  URL.revokeObjectURL(href);
}

/** With a `body`, the file is asked for by POST. */
export async function download(url, name, body) {
  const response = await send(body ? "POST" : "GET", url, { body });
  save(await response.blob().catch(noAnswer), name);
}
