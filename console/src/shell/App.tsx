import "./shell.css";
import { useLayoutEffect, useRef } from "preact/hooks";
import { AgentsPage } from "../agents/AgentsPage";
import { apiKey, get } from "../api";
import { type Caller, SignedIn } from "../caller";
import { LateAnswers } from "../calls/LateAnswers";
import { ChatPage } from "../chat/ChatPage";
import { InboxPage } from "../inbox/InboxPage";
import { type Inbox, useInbox } from "../inbox/useInbox";
import { JudgePage } from "../judge/JudgePage";
import { keepOnlyFor } from "../personal";
import { links, type Route, route } from "../router";
import { SessionsPage } from "../sessions/SessionsPage";
import { useStore } from "../store";
import { TracePage } from "../trace/TracePage";
import { Empty, ErrorNote, Loading, Page, useLoad } from "../ui";
import { WebhooksPage } from "../webhooks/WebhooksPage";
import { Navigation } from "./Navigation";
import { SignIn } from "./SignIn";

function pageAt(at: Route, inbox: Inbox) {
  switch (at.page) {
    case "sessions":
      return <SessionsPage />;
    case "children":
      return <SessionsPage key={at.sessionId} parentSessionId={at.sessionId} />;
    case "agents":
      return <AgentsPage name={at.agent} />;
    case "webhooks":
      return <WebhooksPage key={at.sessionId} sessionId={at.sessionId} />;
    case "chat":
      return <ChatPage key={at.sessionId} sessionId={at.sessionId} />;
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
            <a class="button" href={links.sessions}>
              Go to sessions
            </a>
          </Empty>
        </Page>
      );
  }
}

async function readCaller(): Promise<Caller> {
  const key = apiKey.value;
  const caller = await get<Caller>("/whoami");
  if (key === apiKey.value) keepOnlyFor(caller, key);
  return caller;
}

function Shell() {
  const at = useStore(route);
  const inbox = useInbox();
  const { data: caller, error, reload } = useLoad(readCaller, [], (read) => (read ? 60_000 : 1000));
  const main = useRef<HTMLElement>(null);
  // The choice of an agent must keep the focus.
  const place = at.page === "agents" ? at.page : JSON.stringify(at);
  const firstPlace = useRef<string | undefined>(place);

  // Another page starts at its top, for the keyboard too.
  useLayoutEffect(() => {
    if (place === firstPlace.current) return;
    firstPlace.current = undefined;
    main.current!.scrollTop = 0;
    main.current!.focus();
    if (at.page === "inbox") inbox.reload();
  }, [place]);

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
