import { setTimeout as sleep } from "node:timers/promises";
import {
  type Client,
  Code,
  ConnectError,
  createClient,
  type Interceptor,
  type Transport,
} from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";
import { type Refusal, RefusalReasonSchema, RefusalSchema } from "./gen/pilothouse/v1/errors_pb.js";
import type { Event } from "./gen/pilothouse/v1/events_pb.js";
import { SessionService } from "./gen/pilothouse/v1/session_pb.js";

const ATTEMPTS = 30;
const PAUSE_MS = 1000;
// Connect names a broken connection by how it broke.
const BROKEN = [Code.Unavailable, Code.Aborted, Code.Canceled, Code.Internal];

export type Sessions = Client<typeof SessionService>;

export function connect(address: string, key: string): Sessions {
  return createClient(SessionService, transport(address, key));
}

export function transport(address: string, key: string): Transport {
  const bearer: Interceptor = (next) => (request) => {
    request.header.set("authorization", `Bearer ${key}`);
    return next(request);
  };
  // Pings find a connection that died without a word.
  const options = { baseUrl: `http://${address}`, interceptors: [bearer, retry], pingIntervalMs: 10_000 };
  return createGrpcTransport(options);
}

/** Sends the same request again, so its idempotency key makes it count once. */
const retry: Interceptor = (next) => async (request) => {
  for (let attempt = 1; ; attempt++) {
    try {
      return await next(request);
    } catch (error) {
      if (request.stream || request.signal.aborted || !isOutage(error) || attempt === ATTEMPTS) throw error;
      console.error(`trying again: ${explain(error)}`);
      await sleep(PAUSE_MS);
    }
  }
};

/** Yields each event after the cursor once, until the caller stops. */
export async function* watch(sessions: Sessions, sessionId: string, cursor: number): AsyncGenerator<Event> {
  for (;;) {
    const leave = new AbortController();
    try {
      for await (const batch of sessions.watch({ sessionId, afterSeq: cursor }, { signal: leave.signal })) {
        for (const event of batch.events) {
          yield event;
          cursor = event.seq;
        }
      }
    } catch (error) {
      if (!isOutage(error)) throw error;
      console.error(`reconnecting after event ${cursor}: ${explain(error)}`);
    } finally {
      leave.abort();
    }
    await sleep(PAUSE_MS);
  }
}

/** Undefined unless the server refused the call. */
export function refusalOf(error: unknown): Refusal | undefined {
  return ConnectError.from(error).findDetails(RefusalSchema)[0];
}

export function explain(error: unknown): string {
  const refusal = refusalOf(error);
  if (!refusal) return ConnectError.from(error).rawMessage;
  const reason = RefusalReasonSchema.value[refusal.reason]?.name ?? refusal.reason;
  return `${reason}: ${refusal.message}; ${refusal.wayOut}`;
}

export function isOutage(error: unknown): boolean {
  const { code } = ConnectError.from(error);
  return refusalOf(error) ? code === Code.Unavailable : BROKEN.includes(code);
}
