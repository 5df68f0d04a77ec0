// Requests that wait for their time.
import { useState } from "preact/hooks";
import { command, get, newKey, sessionPath } from "../api";
import { ForRole } from "../caller";
import { links } from "../router";
import { UserLink } from "../sessions/UserLink";
import type { ListTimersResponse, Session, Timer } from "../types";
import {
  Badge,
  Button,
  Code,
  count,
  dateAndTime,
  Dialog,
  Due,
  Empty,
  ErrorNote,
  Loading,
  Pager,
  pageTokenIn,
  Time,
  useLoad,
} from "../ui";

const PAGE_SIZE = 25;
const REFRESH_MS = 3000;

interface Scope {
  sessionId?: string;
  user?: string;
}

const useTimers = ({ sessionId, user }: Scope, pageToken?: string) =>
  useLoad(
    () => get<ListTimersResponse>("/timers", { sessionId, user, pageSize: PAGE_SIZE, pageToken }),
    [sessionId, user, pageToken],
    REFRESH_MS,
  );

const setter = ({ byAgent, fromUser }: Timer) =>
  byAgent ? "the agent" : fromUser ? "the user" : "your application or staff";

interface ItemsProps {
  timers: Timer[];
  /** They are shown in their own session, so need not name it. */
  inChat?: boolean;
  onCancel(timer: Timer): void;
}

function Items({ timers, inChat, onCancel }: ItemsProps) {
  return (
    <ul class="card items" aria-label="Timers" tabIndex={inChat ? 0 : undefined}>
      {timers.map((timer) => (
        <li key={timer.timerId}>
          <div class="row">
            <strong>
              <Due time={timer.dueTime!} />
            </strong>
            <ForRole least="ROLE_USER">
              <Button
                small
                label={`Cancel the timer for ${dateAndTime(timer.dueTime!)}`}
                onClick={() => onCancel(timer)}
              >
                Cancel…
              </Button>
            </ForRole>
          </div>
          <p class="truncate">
            <bdi>{timer.text}</bdi>
          </p>
          <p class="muted">
            Set by {setter(timer)}, <Time time={timer.setTime!} />
            {!inChat && (
              <>
                {" · "}
                <a href={links.chat(timer.sessionId!)}>Session of {timer.agent}</a>
                {timer.user && " · "}
                {timer.user && <UserLink user={timer.user} />}
              </>
            )}
          </p>
        </li>
      ))}
    </ul>
  );
}

/** Keep it open when its timer leaves the list, so that a cancel that comes too late is refused and not lost. */
function CancelDialog({ timer, onClose }: { timer: Timer; onClose(): void }) {
  const [key] = useState(newKey);
  const cancel = () => command(sessionPath(timer.sessionId!, "timers", timer.timerId!, "cancel"), {}, key);
  return (
    <Dialog
      title="Cancel this timer?"
      confirm="Cancel timer"
      dismiss="Keep it"
      danger
      onConfirm={cancel}
      onClose={onClose}
    >
      <p class="muted">
        It is due <Due time={timer.dueTime!} />. If you cancel it, its turn never runs.
      </p>
      {timer.text && <Code label="Text" text={timer.text} />}
    </Dialog>
  );
}

/** The tenant's timers, or those of a session or a user. The soonest comes first. */
export function TimerList({ query, ...scope }: Scope & { query: URLSearchParams }) {
  const { data, error, reload } = useTimers(scope, pageTokenIn(query));
  const [cancelling, setCancelling] = useState<Timer>();
  return (
    <>
      <ErrorNote error={error} onRetry={reload} />
      {!data && !error && <Loading />}
      {data?.timers.length === 0 && (
        <div class="card">
          <Empty icon="clock" title={pageTokenIn(query) ? "No later timers" : "No timer is waiting"}>
            <p>
              A timer sends a request to its session later. Choose <em>Later</em> under a chat's message box,
              or let an agent set its own with <code>follow_ups</code>.
            </p>
          </Empty>
        </div>
      )}
      {!!data?.timers.length && <Items timers={data.timers} onCancel={setCancelling} />}
      <Pager query={query} nextToken={data?.nextPageToken} labels={["Sooner", "Later"]} />
      {cancelling && <CancelDialog timer={cancelling} onClose={() => setCancelling(undefined)} />}
    </>
  );
}

function SessionTimers({ sessionId, onCancel }: { sessionId: string; onCancel(timer: Timer): void }) {
  const { data, error, reload } = useTimers({ sessionId });
  return (
    <>
      <ErrorNote error={error} onRetry={reload} />
      {!data && !error && <Loading />}
      {!!data?.timers.length && <Items timers={data.timers} inChat onCancel={onCancel} />}
      {data?.nextPageToken && <a href={links.timers(sessionId)}>All of this session's timers</a>}
    </>
  );
}

/** Above a chat's message box, while the session has timers. */
export function TimerBar({ session: { sessionId, timers, nextTimerTime } }: { session: Session }) {
  const [open, setOpen] = useState(false);
  const [cancelling, setCancelling] = useState<Timer>();
  return (
    <>
      {!!timers && (
        <div class="timer-bar stack tight" role="group" aria-label="Waiting timers">
          <div class="turn-bar">
            <Badge icon="clock">{count(timers, "timer")}</Badge>
            <span class="turn-activity truncate">
              {timers > 1 ? "The next is due" : "Due"} <Due time={nextTimerTime!} />
            </span>
            <button type="button" class="button small" aria-expanded={open} onClick={() => setOpen(!open)}>
              {open ? "Hide timers" : "Show timers"}
            </button>
          </div>
          {open && <SessionTimers sessionId={sessionId} onCancel={setCancelling} />}
        </div>
      )}
      {cancelling && <CancelDialog timer={cancelling} onClose={() => setCancelling(undefined)} />}
    </>
  );
}
