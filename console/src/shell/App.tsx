import { useRef } from "preact/hooks";
import { AgentsPage } from "../agents/AgentsPage";
import { apiKey, get, signInProblem } from "../api";
import { SignedIn } from "../caller";
import { LateAnswers } from "../calls/LateAnswers";
import { ChatPage } from "../chat/ChatPage";
import { type Inbox, InboxPage, useInbox } from "../inbox/InboxPage";
import { JudgePage } from "../judge/JudgePage";
import { forgetEverything, keepOnlyFor } from "../personal";
import { ReplaysPage } from "../replays/ReplaysPage";
import { links, type Route, route } from "../router";
import { SchedulePage } from "../schedules/SchedulePage";
import { SchedulesPage } from "../schedules/SchedulesPage";
import { SessionsPage } from "../sessions/SessionsPage";
import { remembered, useStore } from "../store";
import { TracePage } from "../trace/TracePage";
import type { WhoAmIResponse } from "../types";
import { Button, Empty, enumWord, ErrorNote, Icon, type IconName, Loading, Page, useLoad } from "../ui";
import { UsagePage } from "../usage/UsagePage";
import { UserPage } from "../users/UserPage";
import { WebhooksPage } from "../webhooks/WebhooksPage";
import { usePlaces } from "./places";
import { SignIn } from "./SignIn";

function pageAt(at: Route, inbox: Inbox) {
  const { query } = at;
  switch (at.page) {
    case "sessions":
      return <SessionsPage query={query} />;
    case "children":
      return <SessionsPage key={at.sessionId} query={query} parentSessionId={at.sessionId} />;
    case "user":
      return <UserPage key={at.user} user={at.user} query={query} />;
    case "usage":
      return <UsagePage query={query} />;
    case "agents":
      return <AgentsPage name={query.get("agent") ?? undefined} />;
    case "schedules":
      return <SchedulesPage query={query} />;
    case "schedule":
      return <SchedulePage key={at.name} name={at.name} />;
    case "webhooks":
      return <WebhooksPage query={query} />;
    case "replays":
      return <ReplaysPage key={at.path} replayId={at.replayId} sessionId={at.sessionId} query={query} />;
    case "chat":
      return <ChatPage key={at.sessionId} sessionId={at.sessionId} query={query} />;
    case "trace":
      return <TracePage key={at.turnId} sessionId={at.sessionId} turnId={at.turnId} />;
    case "inbox":
      return <InboxPage inbox={inbox} />;
    case "judge":
      return <JudgePage />;
    case "missing":
      return (
        <Page title="Not found">
          <Empty icon="ban" title="There is no such page">
            <a class="button" href={links.sessions()}>
              Go to sessions
            </a>
          </Empty>
        </Page>
      );
  }
}

async function readCaller(): Promise<WhoAmIResponse | undefined> {
  const key = apiKey.value;
  const caller = await get<WhoAmIResponse>("/whoami");
  if (key !== apiKey.value) return undefined;
  if (caller.user) {
    signOut(
      `That token is for ${caller.user}, a user of your application, and the console is for your own staff. ` +
        "Sign in with an API key, or with a token that names no user.",
    );
    return undefined;
  }
  keepOnlyFor(caller, key);
  return caller;
}

function Shell() {
  const at = useStore(route);
  const inbox = useInbox(at);
  const { data: caller, error, reload } = useLoad(readCaller, [], (read) => (read ? 60_000 : 1000));
  const main = useRef<HTMLElement>(null);
  usePlaces(main, at, !!caller);

  return (
    <div class="shell">
      <Navigation page={at.page} caller={caller} waiting={inbox.count} onSkip={() => main.current!.focus()} />
      <div class="workspace">
        {caller && <LateAnswers />}
        <main ref={main} tabIndex={-1}>
          {/* Which controls and which drafts a page shows depends on who it is. */}
          {caller ? (
            <SignedIn.Provider value={caller}>{pageAt(at, inbox)}</SignedIn.Provider>
          ) : (
            <Page title="Signing in">
              {error ? <ErrorNote error={error} onRetry={reload} /> : <Loading />}
            </Page>
          )}
        </main>
      </div>
    </div>
  );
}

export function App() {
  const key = useStore(apiKey);
  // Another tab may sign in as someone else, and nothing of the last caller's may stay.
  return key ? <Shell key={key} /> : <SignIn />;
}

const theme = remembered("pilothouse.theme");
const applyTheme = () => (document.documentElement.dataset.theme = theme.value);
theme.subscribe(applyTheme);
applyTheme();

function ThemeButton() {
  const chosen = useStore(theme);
  const [icon, next]: [IconName, string] =
    chosen === "light" ? ["sun", "dark"] : chosen === "dark" ? ["moon", ""] : ["contrast", "light"];
  return (
    <Button kind="quiet" icon={icon} label={`Theme: ${chosen || "system"}`} onClick={() => theme.set(next)} />
  );
}

function signOut(problem = "") {
  forgetEverything();
  signInProblem.set(problem);
  apiKey.set("");
}

function Navigation({
  page,
  caller,
  waiting,
  onSkip,
}: {
  page: Route["page"];
  caller?: WhoAmIResponse;
  waiting: string;
  onSkip(): void;
}) {
  const item = (href: string, icon: IconName, label: string, current: boolean, badge = "") => (
    <a
      href={href}
      aria-current={current ? "page" : undefined}
      aria-label={badge ? `${label}, ${badge} waiting` : undefined}
    >
      <Icon name={icon} />
      <span>{label}</span> {badge && <span class="nav-count">{badge}</span>}
    </a>
  );
  return (
    <header class="sidebar">
      <button type="button" class="button skip" onClick={onSkip}>
        Skip to content
      </button>
      <div class="brand">
        <span class="logo">
          <Icon name="helm" />
        </span>
        <span>Pilothouse</span>
      </div>
      <nav aria-label="Main">
        {item(
          links.sessions(),
          "chat",
          "Sessions",
          ["sessions", "user", "children", "chat", "trace"].includes(page),
        )}
        {item(links.inbox, "inbox", "Inbox", page === "inbox", waiting)}
        {item(links.schedules(), "calendar", "Schedules", page === "schedules" || page === "schedule")}
        {item(links.usage(), "chart", "Usage", page === "usage")}
        {item(links.agents(), "tool", "Agents", page === "agents")}
        {item(links.replays(), "refresh", "Replays", page === "replays")}
        {item(links.webhooks(), "bell", "Webhooks", page === "webhooks")}
        {item(links.judge, "scales", "Judge", page === "judge")}
      </nav>
      <span class="visually-hidden" role="status">
        {waiting && `${waiting} waiting in the inbox`}
      </span>
      <div class="caller" role="group" aria-label="Signed in as">
        <strong class="truncate" title={caller?.name}>
          {caller?.name}
        </strong>{" "}
        <span class="muted truncate">{caller && `${enumWord(caller.role, "ROLE")} in ${caller.tenant}`}</span>
      </div>
      <div class="sidebar-tools">
        <ThemeButton />
        <Button kind="quiet" icon="exit" label="Sign out" onClick={() => signOut()} />
      </div>
    </header>
  );
}
