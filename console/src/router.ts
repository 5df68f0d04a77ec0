import { withQuery } from "./api";
import { Store } from "./store";

export type Route =
  | { page: "sessions" | "inbox" | "judge" | "missing" }
  | { page: "agents"; agent?: string }
  | { page: "webhooks"; sessionId?: string }
  | { page: "chat" | "children"; sessionId: string }
  | { page: "trace"; sessionId: string; turnId: string };

export const links = {
  sessions: "#/sessions",
  inbox: "#/inbox",
  judge: "#/judge",
  agents: (agent?: string) => withQuery("#/agents", { agent }),
  webhooks: (session?: string) => withQuery("#/webhooks", { session }),
  children: (sessionId: string) => `#/sessions/${sessionId}/children`,
  chat: (sessionId: string) => `#/sessions/${sessionId}`,
  trace: (sessionId: string, turnId: string) => `#/sessions/${sessionId}/trace/${turnId}`,
};

function parse(hash: string): Route {
  const [, sessionId, turnId] = hash.match(/^#\/sessions\/([\w-]+)(?:\/trace\/([\w-]+))?\/?$/) ?? [];
  if (sessionId) return turnId ? { page: "trace", sessionId, turnId } : { page: "chat", sessionId };
  const [, parentId] = hash.match(/^#\/sessions\/([\w-]+)\/children\/?$/) ?? [];
  if (parentId) return { page: "children", sessionId: parentId };
  const [, page, query] = hash.match(/^#\/(agents|webhooks)\/?(\?.*)?$/) ?? [];
  const given = (name: string) => new URLSearchParams(query).get(name) ?? undefined;
  if (page === "agents") return { page, agent: given("agent") };
  if (page === "webhooks") return { page, sessionId: given("session") };
  if (/^(#\/?|#\/sessions\/?|#code=.*)?$/.test(hash)) return { page: "sessions" };
  if (/^#\/inbox\/?$/.test(hash)) return { page: "inbox" };
  return { page: /^#\/judge([/?]|$)/.test(hash) ? "judge" : "missing" };
}

export const route = new Store(parse(location.hash));
addEventListener("hashchange", () => route.set(parse(location.hash)));

export function go(link: string): void {
  location.hash = link;
}
