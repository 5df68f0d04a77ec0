// Sessions, searched and filtered as the address says.
import { useState } from "preact/hooks";
import { useAgentOptions } from "../agents/useAgents";
import { get, sessionPath } from "../api";
import { ForRole } from "../caller";
import { changeQuery, links } from "../router";
import type { ListSessionsResponse, Session } from "../types";
import {
  Badge,
  Button,
  ChoiceFilter,
  classes,
  count,
  DayFilter,
  Empty,
  ErrorNote,
  Icon,
  Loading,
  Pager,
  pageTokenIn,
  StatusBadge,
  STATUSES,
  TextFilter,
  Time,
  useLoad,
} from "../ui";
import { DeleteSession } from "./dialogs";
import { METADATA_HINT, typedMetadata } from "./metadata";
import { plainPreview, sessionTitle } from "./title";
import { UserLink } from "./UserLink";
import { Marked } from "./words";

const PAGE_SIZE = 25;
const REFRESH_MS = 3000;
const FILTERS = ["text", "user", "agent", "status", "since", "until", "metadata"];
const STATUS_OPTIONS = Object.entries(STATUSES).map(([status, [word]]): [string, string] => [status, word]);

function Row({ session, text, onDelete }: { session: Session; text: string; onDelete(): void }) {
  const title = sessionTitle(session);
  const queued = session.queuedTurnIds?.length ?? 0;
  return (
    <li class="session">
      <div class="session-text">
        <a
          class="session-title truncate"
          href={links.chat(session.sessionId, { find: text, at: session.match?.seq })}
        >
          <bdi>{title}</bdi>
        </a>
        <p class={classes("muted", session.match ? "session-match" : "truncate")}>
          {session.copied && <Badge icon="fork">{session.copied.imported ? "Import" : "Fork"}</Badge>}
          {session.goal?.status === "GOAL_STATUS_ACTIVE" && <Badge icon="flag">Goal</Badge>}
          {!!session.timers && <Badge icon="clock">{count(session.timers, "timer")}</Badge>}
          {session.children?.length ? (
            <Badge icon="family">{count(session.children.length, "child session")}</Badge>
          ) : null}
          <bdi>
            {session.match?.text ? (
              <Marked text={session.match.text} search={text} />
            ) : (
              plainPreview(session.preview ?? "No messages yet")
            )}
          </bdi>
        </p>
      </div>
      <div class="session-facts">
        <span class="session-parties">
          {session.user && <UserLink user={session.user} />}
          <span class="truncate">{session.agent}</span>
        </span>
        <span class="session-status">
          <StatusBadge status={session.turnStatus} />
          {session.wait && <span>waits for a {session.wait.tools ? "worker" : "model"}</span>}
          {queued > 0 && session.turnStatus !== "TURN_STATUS_QUEUED" && <span>+{queued} queued</span>}
        </span>
        <Time time={session.updateTime} />
      </div>
      <ForRole least="ROLE_ADMIN">
        <Button kind="quiet" small icon="trash" label={`Delete ${title}`} onClick={onDelete} />
      </ForRole>
    </li>
  );
}

function Filters({ query, ofOneUser }: { query: URLSearchParams; ofOneUser: boolean }) {
  const agents = useAgentOptions();
  const set = FILTERS.filter((name) => name !== "text" && query.get(name)).length;
  const [open, setOpen] = useState(set > 0);
  const clear = () => changeQuery(Object.fromEntries(FILTERS.map((name) => [name, ""])));
  return (
    <search class="stack tight" aria-label="Sessions">
      <div class="search-bar">
        <TextFilter query={query} name="text" label="Search" placeholder="Words or an order number" live />
        <button type="button" class="button" aria-expanded={open} onClick={() => setOpen(!open)}>
          <Icon name="filter" />
          Filters {set > 0 && <Badge tone="accent">{set}</Badge>}
        </button>
        <Button
          kind="quiet"
          icon="close"
          label="Clear the search and the filters"
          disabled={!set && !query.get("text")}
          onClick={clear}
        />
      </div>
      {open && (
        <div class="filters">
          {!ofOneUser && <TextFilter query={query} name="user" label="User" placeholder="Any" />}
          <ChoiceFilter query={query} name="agent" label="Agent" options={agents} />
          <ChoiceFilter query={query} name="status" label="Status" options={STATUS_OPTIONS} />
          <TextFilter query={query} name="metadata" label="Metadata" placeholder={METADATA_HINT} />
          <DayFilter query={query} name="since" label="Last active from" />
          <DayFilter query={query} name="until" label="Last active to" />
        </div>
      )}
    </search>
  );
}

interface Props {
  query: URLSearchParams;
  /** Lists only this session's children. */
  parentSessionId?: string;
  /** Lists only this user's sessions. */
  user?: string;
}

export function SessionList({ query, ...scope }: Props) {
  const [deleting, setDeleting] = useState<Session>();
  const filters = Object.fromEntries(FILTERS.map((name) => [name, query.get(name) ?? ""]));
  const filtered = Object.values(filters).some(Boolean);
  const pageToken = pageTokenIn(query);
  const { data, error, reload } = useLoad(
    async () => {
      const metadata = JSON.stringify(typedMetadata(filters.metadata!));
      const asked = { ...filters, metadata, ...scope, pageSize: PAGE_SIZE, pageToken };
      return get<ListSessionsResponse>(sessionPath(), asked);
    },
    [`${query}`],
    REFRESH_MS,
  );
  const found = data && count(data.sessions.length, "session") + (data.nextPageToken ? ", and more" : "");

  return (
    <>
      <Filters query={query} ofOneUser={!!scope.user} />
      <p class="visually-hidden" role="status">
        {filtered && found && `Found ${found}`}
      </p>
      <ErrorNote error={error} onRetry={error?.reason === "INVALID" ? undefined : reload} />
      {!data && !error && <Loading />}
      {data?.sessions.length === 0 && (
        <div class="card">
          {filtered && !pageToken ? (
            <Empty icon="search" title="No session matches">
              <p>A session must have each word whole, and pass every filter.</p>
            </Empty>
          ) : (
            <Empty icon="chat" title={pageToken ? "No older sessions" : "No sessions yet"}>
              <p>
                {scope.parentSessionId
                  ? "A child session starts when the agent hands a task to another."
                  : "Sessions appear here whether they start in this console, on the command line or through the API."}
              </p>
            </Empty>
          )}
        </div>
      )}
      {!!data?.sessions.length && (
        <ul class="card sessions" aria-label="Sessions">
          {data.sessions.map((session) => (
            <Row
              key={session.sessionId}
              session={session}
              text={filters.text!}
              onDelete={() => setDeleting(session)}
            />
          ))}
        </ul>
      )}
      <Pager query={query} nextToken={data?.nextPageToken} />
      {deleting && (
        <DeleteSession
          sessionId={deleting.sessionId}
          title={sessionTitle(deleting)}
          onClose={() => setDeleting(undefined)}
        />
      )}
    </>
  );
}
