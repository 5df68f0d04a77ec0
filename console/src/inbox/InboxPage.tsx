import { useLayoutEffect, useRef } from "preact/hooks";
import { get } from "../api";
import { ActionCard } from "../calls/ToolCard";
import { stopCause, TurnControls } from "../calls/TurnControls";
import { isHeldByRestore } from "../log/conversation";
import { changeQuery, links, type Route } from "../router";
import { plainPreview, sessionTitle } from "../sessions/title";
import { UserLink } from "../sessions/UserLink";
import type { ListWaitingResponse, Waiting } from "../types";
import { Badge, Button, count, Empty, ErrorNote, Loading, Page, StatusBadge, Time, useLoad } from "../ui";
import { BulkActions } from "./BulkActions";

function Item({ session, turn, actions = [] }: Waiting) {
  const { sessionId, preview, queuedTurnIds = [] } = session;
  const title = sessionTitle(session);
  const cause = turn && stopCause(turn);
  const restored = isHeldByRestore(turn);
  const pending = actions.some((action) => !action.background);
  // The turn that parked a call waits for nobody, and may be over.
  const waits = pending || /SUSPENDED|INTERRUPTED|FAILED/.test(turn?.status ?? "");
  return (
    <article class="card waiting" aria-label={title}>
      <header>
        <h2 class="truncate">
          <a href={links.chat(sessionId)}>
            <bdi>{title}</bdi>
          </a>
        </h2>
        <span class="muted">
          {session.user && (
            <>
              <UserLink user={session.user} /> ·{" "}
            </>
          )}
          {session.agent} · <Time time={session.updateTime} />
        </span>
      </header>
      {preview && preview !== title && !queuedTurnIds.length && (
        <p class="muted truncate">
          <bdi>{plainPreview(preview)}</bdi>
        </p>
      )}
      {actions.map((action) => (
        <ActionCard key={action.requestId} sessionId={sessionId} action={action} />
      ))}
      {cause && <p class={`note ${turn?.failure ? "tone-bad" : "tone-neutral"}`}>{cause}</p>}
      {turn && waits && (
        <footer>
          {restored && <Badge tone="warn">Held by a restore</Badge>}
          {!restored && turn.status !== "TURN_STATUS_SUSPENDED" && <StatusBadge status={turn.status} />}
          <span class="waiting-queue">
            {queuedTurnIds.length > 0 && `${count(queuedTurnIds.length, "turn")} queued behind it`}
          </span>
          <TurnControls
            key={turn.turnId}
            sessionId={sessionId}
            title={title}
            turn={turn}
            pending={actions.some((action) => !action.background && !action.awaited)}
            reached={turn.failure?.budget}
          />
        </footer>
      )}
    </article>
  );
}

export function InboxPage({ inbox: { data, error, reload, growing, showMore } }: { inbox: Inbox }) {
  return (
    <Page
      title="Inbox"
      subtitle="Everything that waits for a person, longest wait first"
      actions={<BulkActions waiting={data?.waiting ?? []} />}
    >
      <ErrorNote error={error} onRetry={reload} />
      {data?.waiting.length === 0 && (
        <div class="card">
          <Empty icon="check" title="Nothing is waiting">
            <p>
              Approvals, requests for a result, and stopped or failed turns from every session appear here.
            </p>
          </Empty>
        </div>
      )}
      {data?.waiting.map((item) => (
        <Item key={item.session.sessionId} {...item} />
      ))}
      {data?.more && (
        <Button busy={growing && !error} onClick={showMore}>
          Show more
        </Button>
      )}
      {growing && !error && <Loading />}
    </Page>
  );
}

const REFRESH_MS = 3000;

async function readPages(pages: number): Promise<{ waiting: Waiting[]; more: boolean; pages: number }> {
  // A session that moves on between two pages may be in both.
  const found = new Map<string, Waiting>();
  let pageToken: string | undefined;
  let left = pages;
  do {
    const page = await get<ListWaitingResponse>("/waiting", { pageToken });
    for (const item of page.waiting) found.set(item.session.sessionId, item);
    pageToken = page.nextPageToken;
  } while (pageToken && --left);
  return { waiting: [...found.values()], more: !!pageToken, pages };
}

/** All that waits for a person. The navigation and the inbox page share one. */
export function useInbox({ page, query }: Route) {
  // It stays as it is on other pages, so that Back finds the whole list there.
  const pages = useRef(1);
  if (page === "inbox") pages.current = Math.max(1, parseInt(query.get("pages") ?? "") || 1);
  const loaded = useLoad(() => readPages(pages.current), [], REFRESH_MS);
  useLayoutEffect(() => void (page === "inbox" && loaded.reload()), [page, pages.current]);
  const total = loaded.data?.waiting.reduce((sum, item) => sum + (item.actions?.length || 1), 0);
  return {
    ...loaded,
    count: total ? `${total}${loaded.data!.more ? "+" : ""}` : "",
    growing: (loaded.data?.pages ?? 0) < pages.current,
    showMore: () => changeQuery({ pages: `${pages.current + 1}` }, true),
  };
}

export type Inbox = ReturnType<typeof useInbox>;
