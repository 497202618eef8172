// Calls the server.

import { currentKey, replaceKey } from "./keys.js";

export class Refusal extends Error {
  /**
   * @param {number} status 0 if the server could not be reached
   * @param {{message: string, code?: string | null}} error
   */
  constructor(status, { message, code }) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

const unreachable = () =>
  new Refusal(0, { message: "Siskin is not answering. Start it again with `siskin app`." });

/**
 * @param {string} method
 * @param {string} path
 * @param {unknown} body
 * @param {AbortSignal} [signal]
 * @returns {Promise<Response>}
 */
async function send(method, path, body, signal) {
  const pending = currentKey();
  const key = await pending;
  const headers = new Headers(key ? { authorization: `Bearer ${key}` } : {});
  // Half of a surrogate pair, as a cut can leave, is not JSON that the server takes.
  const json = JSON.stringify(body, (_, it) => (typeof it === "string" ? it.toWellFormed() : it));
  const request = { method, headers, body: body instanceof Blob ? body : json, signal };
  const response = await fetch(`app/${path}`, { ...request, cache: "no-store" }).catch(() => {
    throw unreachable();
  });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  if (response.status === 401) {
    replaceKey(pending, refusal?.error?.code !== "missing_secret");
    return send(method, path, body, signal);
  }
  throw new Refusal(response.status, refusal?.error ?? unreachable());
}

/**
 * @param {"GET" | "POST" | "PUT" | "DELETE"} method
 * @param {string} path
 * @param {unknown} [body]
 * @returns {Promise<any>}
 */
export async function call(method, path, body) {
  return (await send(method, path, body)).json();
}

/**
 * Nothing if there is no such file.
 * @param {string} path
 */
export async function fetchFile(path) {
  try {
    return await (await send("GET", path, undefined)).blob();
  } catch (error) {
    if (error instanceof Refusal && error.status === 404) return undefined;
    throw error;
  }
}

/**
 * Yields a stream's events. One that holds an error is thrown, and so is a broken connection.
 * @param {string} path
 * @param {unknown} body
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<any>}
 */
export async function* events(path, body, signal) {
  const response = await send("POST", path, body, signal);
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const part = await reader?.read().catch(() => undefined);
    if (!part || part.done) throw unreachable();
    const lines = (rest + part.value).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines.filter((it) => it.startsWith("data: "))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Refusal(500, event.error);
      yield event;
    }
  }
}
