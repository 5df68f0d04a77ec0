// All that says what a page shows is in its address, so that a link, a reload and Back keep it.
import { newKey, withQuery } from "./api";
import { Store } from "./store";

type Target =
  | { page: "sessions" | "inbox" | "usage" | "agents" | "schedules" | "webhooks" | "judge" | "missing" }
  | { page: "user"; user: string }
  | { page: "schedule"; name: string }
  | { page: "replays"; replayId?: string; sessionId?: string }
  | { page: "chat" | "children"; sessionId: string }
  | { page: "trace"; sessionId: string; turnId: string };

export type Route = Target & {
  path: string;
  query: URLSearchParams;
  /** Names this entry of the tab's history. */
  visit: string;
};

type Query = Record<string, string | number | undefined>;

export const links = {
  sessions: (filters: Query = {}) => withQuery("#/sessions", filters),
  inbox: "#/inbox",
  judge: "#/judge",
  usage: (filters: Query = {}) => withQuery("#/usage", filters),
  user: (user: string, filters: Query = {}) => withQuery(`#/users/${encodeURIComponent(user)}`, filters),
  agents: (agent?: string) => withQuery("#/agents", { agent }),
  schedules: (name?: string) => `#/schedules${name ? `/${encodeURIComponent(name)}` : ""}`,
  timers: (session?: string) => withQuery("#/schedules", { show: "timers", session }),
  webhooks: (session?: string) => withQuery("#/webhooks", { session }),
  replays: (...ids: string[]) => ["#/replays", ...ids.map(encodeURIComponent)].join("/"),
  children: (sessionId: string) => `#/sessions/${sessionId}/children`,
  chat: (sessionId: string, sought: Query = {}) => withQuery(`#/sessions/${sessionId}`, sought),
  trace: (sessionId: string, turnId: string) => `#/sessions/${sessionId}/trace/${turnId}`,
};

function targetAt(path: string): Target {
  const [, sessionId, turnId] = path.match(/^#\/sessions\/([\w-]+)(?:\/trace\/([\w-]+))?\/?$/) ?? [];
  if (sessionId) return turnId ? { page: "trace", sessionId, turnId } : { page: "chat", sessionId };
  const [, parentId] = path.match(/^#\/sessions\/([\w-]+)\/children\/?$/) ?? [];
  if (parentId) return { page: "children", sessionId: parentId };
  const replay = path.match(/^#\/replays(?:\/([\w-]+)(?:\/([\w-]+))?)?\/?$/);
  if (replay) return { page: "replays", replayId: replay[1], sessionId: replay[2] };
  const [, name] = path.match(/^#\/schedules\/([\w-]+)\/?$/) ?? [];
  if (name) return { page: "schedule", name };
  const [, user] = path.match(/^#\/users\/([^/]+)\/?$/) ?? [];
  try {
    if (user) return { page: "user", user: decodeURIComponent(user) };
  } catch {
    return { page: "missing" };
  }
  if (/^(#\/?|#\/sessions\/?|#code=.*)?$/.test(path)) return { page: "sessions" };
  const page = (["inbox", "usage", "agents", "schedules", "webhooks"] as const).find(
    (each) => path.replace(/\/$/, "") === `#/${each}`,
  );
  return { page: page ?? (/^#\/judge(\/|$)/.test(path) ? "judge" : "missing") };
}

function present(): Route {
  if (!history.state?.visit) history.replaceState({ visit: newKey() }, "");
  const [path = "", query] = location.hash.split(/\?(.*)/);
  return { ...targetAt(path), path, query: new URLSearchParams(query), visit: history.state.visit };
}

export const route = new Store(present());
addEventListener("hashchange", () => route.set(present()));

export function go(link: string): void {
  location.hash = link;
}

export const linkTo = ({ path, query }: Pick<Route, "path" | "query">) =>
  (path.startsWith("#/") ? path : "#/") + (query.size ? `?${query}` : "");

/** Changes the page's query, and starts its list from the first page. `replace` adds no step to Back. */
export function changeQuery(changes: Record<string, string | string[]>, replace = false): void {
  // The route follows the address only a moment later, and two changes may come within it.
  const { path, query } = present();
  query.delete("page");
  for (const [name, values] of Object.entries(changes)) {
    query.delete(name);
    for (const value of [values].flat()) if (value) query.append(name, value);
  }
  const link = linkTo({ path, query });
  if (replace) history.replaceState(history.state, "", link);
  else go(link);
  route.set(present());
}
