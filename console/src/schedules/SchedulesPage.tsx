import { useState } from "preact/hooks";
import { get } from "../api";
import { ForRole } from "../caller";
import { links } from "../router";
import { UserLink } from "../sessions/UserLink";
import { TimerList } from "../timers/TimerList";
import type { ListSchedulesResponse, Schedule } from "../types";
import { Button, Due, Empty, ErrorNote, Loading, Page, Pager, pageTokenIn, Tabs, Time, useLoad } from "../ui";
import { ScheduleDialog } from "./dialogs";
import { Controls, Marks, Outcome, REFRESH_MS } from "./parts";

const PAGE_SIZE = 25;

function Item({ schedule }: { schedule: Schedule }) {
  const { name, description, timeZone, agent, user, text } = schedule;
  const [next, last] = [schedule.nextTimes?.[0], schedule.firings?.[0]];
  return (
    <li>
      <div class="row">
        <a href={links.schedules(name)}>
          <strong>{name}</strong>
        </a>
        <Marks schedule={schedule} />
      </div>
      <p class="truncate">
        <bdi>{text}</bdi>
      </p>
      <p class="muted">
        {description} ({timeZone}){agent && ` · ${agent}`}
        {user && " · "}
        {user && <UserLink user={user} />}
      </p>
      <div class="row schedule-controls">
        <div class="row schedule-times muted">
          {next && (
            <span>
              Next: <Due time={next} />
            </span>
          )}
          {last ? (
            <span>
              Last: <Time time={last.time} /> <Outcome firing={last} />
            </span>
          ) : (
            <span>It has not fired yet</span>
          )}
        </div>
        <Controls schedule={schedule} small />
      </div>
    </li>
  );
}

/** The tenant's schedules, or a user's. */
export function ScheduleList({ query, user }: { query: URLSearchParams; user?: string }) {
  const pageToken = pageTokenIn(query);
  const { data, error, reload } = useLoad(
    () => get<ListSchedulesResponse>("/schedules", { user, pageSize: PAGE_SIZE, pageToken }),
    [user, pageToken],
    REFRESH_MS,
  );
  return (
    <>
      <ErrorNote error={error} onRetry={reload} />
      {!data && !error && <Loading />}
      {data?.schedules.length === 0 && (
        <div class="card">
          <Empty icon="calendar" title={pageToken ? "No more schedules" : "No schedules yet"}>
            <p>
              A schedule sends a text to an agent at set times. An admin can make one on the Schedules page,
              or add a <code>[schedules.NAME]</code> table to the config.
            </p>
          </Empty>
        </div>
      )}
      {!!data?.schedules.length && (
        <ul class="card items" aria-label="Schedules">
          {data.schedules.map((schedule) => (
            <Item key={schedule.name} schedule={schedule} />
          ))}
        </ul>
      )}
      <Pager query={query} nextToken={data?.nextPageToken} labels={["Previous", "Next"]} />
    </>
  );
}

export function SchedulesPage({ query }: { query: URLSearchParams }) {
  const [creating, setCreating] = useState(false);
  const showsTimers = query.get("show") === "timers";
  const sessionId = query.get("session") ?? undefined;
  if (sessionId)
    return (
      <Page
        title="Timers"
        subtitle="This session's, soonest first"
        back={{ href: links.chat(sessionId), label: "Back to the chat" }}
      >
        <TimerList query={query} sessionId={sessionId} />
      </Page>
    );
  return (
    <Page
      title="Schedules"
      subtitle="What agents will be sent later"
      actions={
        <ForRole least="ROLE_ADMIN">
          <Button kind="primary" icon="plus" onClick={() => setCreating(true)}>
            New schedule
          </Button>
        </ForRole>
      }
    >
      <Tabs
        label="Schedules and timers"
        tabs={[
          { label: "Recurring", href: links.schedules(), current: !showsTimers },
          { label: "Timers", href: links.timers(), current: showsTimers },
        ]}
      />
      {showsTimers ? <TimerList query={query} /> : <ScheduleList query={query} />}
      {creating && <ScheduleDialog onClose={() => setCreating(false)} />}
    </Page>
  );
}
