// Serves one tool, `refund`, from this process. remote_tools.proto describes the protocol.
import { setTimeout as sleep } from "node:timers/promises";
import { parseArgs } from "node:util";
import { createClient } from "@connectrpc/connect";
import { explain, isOutage, transport } from "./connection.js";
import { ResultStatus } from "./gen/pilothouse/v1/events_pb.js";
import { type OfferedCall, RemoteToolService } from "./gen/pilothouse/v1/remote_tools_pb.js";

type Refund = { order: string; amount: number };
const ORDERS: Record<string, string> = { A17: "customer-42" };
const parameters = {
  type: "object",
  properties: { order: { type: "string" }, amount: { type: "number" } },
  required: ["order", "amount"],
};
const schema = {
  name: "refund",
  description: "Refunds an order.",
  parameters: Buffer.from(JSON.stringify(parameters)),
};

function check(call: OfferedCall, { order, amount }: Refund) {
  if (ORDERS[order] !== call.user) return { refusal: `${order} is not this customer's order.` };
  return { ask: amount >= 50, summary: `Refund ${amount} on ${order}` };
}

async function refund({ order, amount }: Refund, signal: AbortSignal): Promise<string> {
  signal.throwIfAborted();
  console.log(`[refunded ${amount} on ${order}]`);
  return `Refunded ${amount}.`;
}

// The rest is the same for any tool.

const { values } = parseArgs({ options: { server: { type: "string", default: "127.0.0.1:7400" } } });
const server = createClient(RemoteToolService, transport(values.server, process.env.PILOTHOUSE_API_KEY ?? ""));

async function serve(call: OfferedCall): Promise<void> {
  const { ticket } = call;
  const [stop, over] = [new AbortController(), new AbortController()];
  // The server holds each heartbeat for a few seconds, so this needs no timer.
  void (async () => {
    while (!over.signal.aborted) {
      const reply = await server.renewToolCall({ ticket }, { signal: over.signal }).catch(() => sleep(200));
      if (reply?.stop) stop.abort();
    }
  })();
  try {
    const given: Refund = JSON.parse(Buffer.from(call.arguments).toString());
    const claim = { ticket, ...check(call, given) };
    for (let late = false; ; late = true) {
      const sent = performance.now();
      const { granted, startWithinMs } = await server.claimToolCall(claim);
      if (!granted) {
        if (late) await server.finishToolCall({ ticket, result: { status: ResultStatus.NOT_STARTED } });
        return;
      }
      // After a pause, the call may have been given up since it was granted.
      if (performance.now() - sent < startWithinMs) break;
    }
    const result = await refund(given, stop.signal).then(
      (text) => ({ text }),
      (error) =>
        stop.signal.aborted
          ? { status: ResultStatus.ABORTED }
          : { status: ResultStatus.ERROR, text: `Error: ${error}`, unexpected: true },
    );
    await server.finishToolCall({ ticket, result });
  } finally {
    over.abort();
  }
}

// To drain, close the stream and let the calls finish. A request that was aborted can keep Node alive.
const leaving = new AbortController();
const calls = new Set<Promise<void>>();
async function drain(): Promise<void> {
  leaving.abort();
  while (calls.size) await Promise.all(calls);
  process.exit(0);
}
for (const signal of ["SIGINT", "SIGTERM"]) process.once(signal, drain);

function begin(call: OfferedCall): void {
  const served = serve(call)
    .catch((error) => console.error(`call ${call.callId}: ${explain(error)}`))
    .finally(() => calls.delete(served));
  calls.add(served);
}

const declaration = { name: "typescript", tools: [{ schema, hooks: ["check", "ask_if", "summary"] }] };
while (!leaving.signal.aborted) {
  try {
    for await (const { call } of server.serveTools(declaration, { signal: leaving.signal })) {
      if (call) begin(call);
      else console.log("[serving refund]");
    }
  } catch (error) {
    if (leaving.signal.aborted) break;
    console.error(`${isOutage(error) ? "reconnecting" : "error"}: ${explain(error)}`);
    if (!isOutage(error)) process.exit(1);
    await sleep(1000);
  }
}
