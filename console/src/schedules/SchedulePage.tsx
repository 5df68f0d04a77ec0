import { useState } from "preact/hooks";
import { get } from "../api";
import { ForRole } from "../caller";
import { Facts, Remark } from "../judge/figures";
import { links } from "../router";
import { UserLink } from "../sessions/UserLink";
import type { Firing, GetScheduleResponse, Schedule } from "../types";
import {
  asText,
  Button,
  Code,
  dateAndTime,
  Due,
  Empty,
  ErrorNote,
  Loading,
  Page,
  sentence,
  Time,
  useLoad,
} from "../ui";
import { DeleteSchedule, ScheduleDialog } from "./dialogs";
import { Controls, Marks, MISSES, Outcome, OVERLAPS, REFRESH_MS, schedulePath } from "./parts";

function FiringItem({ firing }: { firing: Firing }) {
  const { dueTime, lastDueTime, time, outcome, reason, sessionId, turnId, turnStatus, runBy } = firing;
  return (
    <li>
      <div class="row">
        <strong>
          {dateAndTime(dueTime)}
          {lastDueTime && ` to ${dateAndTime(lastDueTime)}`}
        </strong>
        <Outcome firing={firing} />
      </div>
      <p class="muted">
        {runBy && `Run by ${runBy}, `}
        <Time time={time} />
        {reason && ` · ${sentence(reason)}`}
        {outcome === "FIRING_OUTCOME_SUBMITTED" &&
          (turnStatus ? (
            <>
              {" · "}
              <a href={links.chat(sessionId!)}>Session</a> ·{" "}
              <a href={links.trace(sessionId!, turnId!)}>Trace</a>
            </>
          ) : (
            " · Its session was deleted"
          ))}
      </p>
    </li>
  );
}

function Details({ schedule }: { schedule: Schedule }) {
  const { name, cron, timeZone, agent, session, user, metadata, overlap, missed, text } = schedule;
  const { paused, pauseReason, fromConfig, nextTimes = [], firings = [] } = schedule;
  return (
    <>
      {paused && (
        <Remark tone="warn">
          <strong>It fires again only when it is resumed.</strong> {sentence(pauseReason ?? "")}
        </Remark>
      )}
      {fromConfig && (
        <Remark>
          To change or remove it, edit <code>[schedules.{name}]</code> in the config.
        </Remark>
      )}
      <section class="card padded stack" aria-label="Settings">
        <Facts
          facts={{
            Cron: <code>{cron}</code>,
            "Time zone": timeZone,
            Agent: agent && <a href={links.agents(agent)}>{agent}</a>,
            Session: session ? <bdi>{session}</bdi> : "A new one each time",
            User: user && <UserLink user={user} />,
            "While its last turn is under way": OVERLAPS[overlap],
            "Times missed in an outage": MISSES[missed],
          }}
        />
        <Code label="Text" text={text} />
        {metadata !== undefined && <Code label="Metadata" text={asText(metadata)} />}
      </section>
      <h2>Recent firings</h2>
      {firings.length ? (
        <ol class="card items" aria-label="Firings">
          {firings.map((firing) => (
            <FiringItem key={`${firing.dueTime} ${firing.outcome} ${firing.turnId}`} firing={firing} />
          ))}
        </ol>
      ) : (
        <div class="card">
          <Empty icon="calendar" title="It has not fired yet" />
        </div>
      )}
      {nextTimes.length > 0 && (
        <>
          <h2>Next, in your time zone</h2>
          <ol class="card items" aria-label="Next times">
            {nextTimes.map((time) => (
              <li key={time}>
                <Due time={time} />
              </li>
            ))}
          </ol>
        </>
      )}
    </>
  );
}

export function SchedulePage({ name }: { name: string }) {
  const [task, setTask] = useState<"edit" | "delete">();
  const { data, error, reload } = useLoad(() => get<GetScheduleResponse>(schedulePath(name)), [], REFRESH_MS);
  const back = { href: links.schedules(), label: "All schedules" };
  const schedule = data?.schedule;
  const onClose = () => setTask(undefined);
  if (error?.reason === "UNKNOWN_SCHEDULE")
    return (
      <Page title={name} back={back}>
        <Empty icon="ban" title="There is no such schedule">
          <p>It was deleted, or the link is for another server.</p>
        </Empty>
      </Page>
    );
  return (
    <Page
      title={name}
      back={back}
      subtitle={
        schedule && (
          <>
            {schedule.description} ({schedule.timeZone}) <Marks schedule={schedule} />
          </>
        )
      }
    >
      <ErrorNote error={error} onRetry={reload} />
      {!schedule && !error && <Loading />}
      {schedule && (
        <>
          <ForRole least="ROLE_USER">
            <div class="row schedule-controls">
              <Controls schedule={schedule} />
              {!schedule.fromConfig && (
                <ForRole least="ROLE_ADMIN">
                  <Button icon="edit" onClick={() => setTask("edit")}>
                    Edit…
                  </Button>
                  <Button icon="trash" onClick={() => setTask("delete")}>
                    Delete…
                  </Button>
                </ForRole>
              )}
            </div>
          </ForRole>
          <Details schedule={schedule} />
          {task === "edit" && <ScheduleDialog schedule={schedule} onClose={onClose} />}
          {task === "delete" && <DeleteSchedule name={name} onClose={onClose} />}
        </>
      )}
    </Page>
  );
}
