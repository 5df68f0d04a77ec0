// Calls to the HTTP API. Paths are relative to /api/v1.
import { remembered, Store } from "./store";

export const apiKey = remembered("pilothouse.key");
/** Why the user was signed out, if they did not ask for it. */
export const signInProblem = new Store("");
/** Counts this tab's commands, so that whatever shows their effects can load again. */
export const commandsSent = new Store(0);

const TIMEOUT_MS = 30_000;

export class ApiError extends Error {
  constructor(
    /** A RefusalReason without its prefix, such as `WRONG_STATUS`. */
    readonly reason: string,
    message: string,
    readonly wayOut = "",
  ) {
    super(message);
  }

  /** The same request may succeed later, and a command may already have been stored. */
  get transient(): boolean {
    return ["UNAVAILABLE", "OVERLOADED", "RATE_LIMITED"].includes(this.reason);
  }
}

export const unreachable = () =>
  new ApiError("UNAVAILABLE", "The server cannot be reached.", "Check that Pilothouse is running.");

export function asApiError(error: unknown): ApiError {
  return error instanceof ApiError ? error : new ApiError("INTERNAL", String(error), "Reload the page.");
}

export function refusal(body: { error: { reason: string; message: string; wayOut?: string } }): ApiError {
  const { reason, message, wayOut } = body.error;
  return new ApiError(reason.replace("REFUSAL_REASON_", ""), message, wayOut);
}

const { rawJSON } = JSON as { rawJSON?(text: string): unknown };
/** Older browsers cannot keep a number as it was written. */
export const KEEPS_NUMBERS = !!rawJSON;

/** Writing the result as JSON gives each number as it was, be it `10.0` or too long for a double. */
export function parseExactly(text: string): unknown {
  return JSON.parse(text, (_, value, context?: { source?: string }) =>
    typeof value === "number" && context?.source && context.source !== `${value}`
      ? rawJSON!(context.source)
      : value,
  );
}

/** Keeps the digits of an integer that a double cannot hold, and every number of a call's arguments. */
export function parseJson<T>(text: string): T {
  // A value is revived before its parents, so only later is it known to be an argument.
  const written = new Map<object, Map<string, string>>();
  function asWritten(value: unknown): unknown {
    if (!value || typeof value !== "object") return value;
    for (const item of Object.values(value)) asWritten(item);
    for (const [key, source] of written.get(value) ?? []) Reflect.set(value, key, rawJSON!(source));
    return value;
  }
  return JSON.parse(text, function (this: object, key, value, context?: { source?: string }) {
    if (key === "arguments") return asWritten(value);
    if (typeof value !== "number" || !context?.source) return value;
    if (Number.isInteger(value) && !Number.isSafeInteger(value)) return rawJSON!(context.source);
    if (context.source !== `${value}`)
      written.set(this, (written.get(this) ?? new Map()).set(key, context.source));
    return value;
  });
}

type Query = Record<string, string | number | boolean | undefined>;

export function withQuery(path: string, query: Query): string {
  const given = Object.entries(query).filter(([, value]) => value !== undefined && value !== "");
  return given.length
    ? `${path}?${new URLSearchParams(given.map(([name, value]) => [name, `${value}`]))}`
    : path;
}

export async function send(path: string, options: RequestInit, key = apiKey.value): Promise<Response> {
  const headers = { ...(key && { Authorization: `Bearer ${key}` }), ...options.headers };
  const response = await fetch(`api/v1${path}`, { cache: "no-store", ...options, headers }).catch(() => {
    throw unreachable();
  });
  if (response.ok) return response;
  // Anything but our error shape comes from a proxy in front of the server.
  const error = await response
    .json()
    .then(refusal)
    .catch(() =>
      response.status >= 500 ? unreachable() : new ApiError("INVALID", `HTTP ${response.status}`),
    );
  if (error.reason === "BAD_KEY" && key && key === apiKey.value) {
    signInProblem.set("The server no longer accepts your key.");
    apiKey.set("");
  }
  throw error;
}

async function call<T>(path: string, options: RequestInit, key?: string): Promise<T> {
  const response = await send(path, options, key);
  const text = await response.text().catch(() => {
    throw unreachable();
  });
  return parseJson<T>(text);
}

export function get<T>(path: string, query: Query = {}): Promise<T> {
  return call(withQuery(path, query), { signal: AbortSignal.timeout(TIMEOUT_MS) });
}

/** Sent once. Some calls, such as teaching the judge, take long, so there is no time limit. */
export function post<T>(path: string, body: object = {}): Promise<T> {
  return call(path, {
    method: "POST",
    body: JSON.stringify(body),
    headers: { "Content-Type": "application/json" },
  });
}

/** A session command. It is repeated, with the same idempotency key, while the server is briefly away. */
export async function command<T>(path: string, body: object | "DELETE" = {}, key = newKey()): Promise<T> {
  // A repeat must not go out in the name of someone who has signed in since.
  const sender = apiKey.value;
  for (let attempt = 0; ; attempt++) {
    try {
      const reply = await call<T>(
        path,
        {
          ...(body === "DELETE" ? { method: body } : { method: "POST", body: JSON.stringify(body) }),
          headers: { "Content-Type": "application/json", "Idempotency-Key": key },
          signal: AbortSignal.timeout(TIMEOUT_MS),
        },
        sender,
      );
      commandsSent.set(commandsSent.value + 1);
      return reply;
    } catch (error) {
      if (!asApiError(error).transient || attempt === 2) throw error;
      await pause(400 * 2 ** attempt);
    }
  }
}

// crypto.randomUUID is missing on plain HTTP, except on loopback.
export const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export const pause = (ms: number) => new Promise((resolve) => setTimeout(resolve, ms));

/** `sessionPath(s, "turns", t)` is `/agent-sessions/{s}/turns/{t}`. */
export const sessionPath = (...parts: (string | number)[]) =>
  ["/agent-sessions", ...parts.map(encodeURIComponent)].join("/");
