// One of the application's users. Pilothouse knows them only by the name on their sessions.
import { useState } from "preact/hooks";
import { useAgents } from "../agents/useAgents";
import { ApiError, command, post } from "../api";
import { ForRole } from "../caller";
import { Remark } from "../judge/figures";
import { links } from "../router";
import { ScheduleList } from "../schedules/SchedulesPage";
import { NewSession } from "../sessions/dialogs";
import { SessionList } from "../sessions/SessionList";
import { TimerList } from "../timers/TimerList";
import type { CreateUserTokenResponse, DeleteUserResponse } from "../types";
import { Button, Code, count, Dialog, ErrorNote, Field, Icon, Loading, Page, Tabs, useLoad } from "../ui";
import { readUsage, UsageTotals } from "../usage/totals";
import { Notes } from "./Notes";

const REFRESH_MS = 10_000;
const LIFETIMES = { 900: "15 minutes", 3600: "An hour", 86400: "A day" };

const VIEWS = [
  { label: "Sessions", View: SessionList },
  { label: "Notes", show: "notes", View: Notes },
  { label: "Timers", show: "timers", View: TimerList },
  { label: "Schedules", show: "schedules", View: ScheduleList },
];

interface Props {
  user: string;
  onClose(): void;
}

function TokenDialog({ user, onClose, onMade }: Props & { onMade(token: CreateUserTokenResponse): void }) {
  const { data, error, reload } = useAgents();
  const [expiresIn, setExpiresIn] = useState("900");
  const [chosen, setAgents] = useState<string[]>();
  const agents = chosen ?? data?.slice(0, 1).map(({ name }) => name) ?? [];
  const make = () => post<CreateUserTokenResponse>("/user-tokens", { user, expiresIn, agents }).then(onMade);
  const toggle = (name: string) =>
    setAgents(agents.includes(name) ? agents.filter((other) => other !== name) : [...agents, name]);
  return (
    <Dialog
      title="Make a token"
      confirm="Make token"
      blocked={!agents.length}
      onConfirm={make}
      onClose={onClose}
    >
      <p class="muted">
        Whoever holds it can read and continue the sessions of <bdi>{user}</bdi>, and read and change their
        notes. It reaches no other user's, and cannot approve a call.
      </p>
      <Field label="Valid for">
        <select value={expiresIn} onChange={(event) => setExpiresIn(event.currentTarget.value)}>
          {Object.entries(LIFETIMES).map(([seconds, label]) => (
            <option key={seconds} value={seconds}>
              {label}
            </option>
          ))}
        </select>
      </Field>
      <fieldset class="agents">
        <legend class="field-label">It may start sessions with</legend>
        <ErrorNote error={error} onRetry={reload} />
        {data?.map(({ name }) => (
          <label key={name}>
            <input type="checkbox" checked={agents.includes(name)} onChange={() => toggle(name)} />
            <strong class="truncate">{name}</strong>
          </label>
        ))}
      </fieldset>
    </Dialog>
  );
}

function DeleteUser({ user, onClose, onDeleted }: Props & { onDeleted(sessions: number): void }) {
  const [typed, setTyped] = useState("");

  async function remove() {
    // A browser would resolve these as steps of the path, however they were escaped.
    if (/^\.\.?$/.test(user))
      throw new ApiError("INVALID", "A browser cannot send this name.", "Use the command line.");
    const { sessions = 0 } = await command<DeleteUserResponse>(
      `/users/${encodeURIComponent(user)}`,
      "DELETE",
    );
    onDeleted(sessions);
  }

  return (
    <Dialog
      title="Delete this user?"
      confirm="Delete user"
      danger
      blocked={typed.trim() !== user.trim()}
      onConfirm={remove}
      onClose={onClose}
    >
      <p class="muted">
        All that belongs to{" "}
        <strong>
          <bdi>{user}</bdi>
        </strong>{" "}
        will be gone for good:
      </p>
      <ul class="losses" aria-label="Deleted">
        <li>Every session of theirs, whatever the filters show. Unfinished turns are cancelled</li>
        <li>Their notes, timers and schedules</li>
        <li>Their workspace, with every file in it</li>
        <li>Their labels. A head that learned from them is taught again</li>
        <li>Their tokens, which stop working</li>
      </ul>
      <Field label="Type the user's name to confirm">
        <input
          autocomplete="off"
          autocapitalize="off"
          value={typed}
          onInput={(event) => setTyped(event.currentTarget.value)}
        />
      </Field>
    </Dialog>
  );
}

export function UserPage({ user, query }: { user: string; query: URLSearchParams }) {
  const [task, setTask] = useState<"session" | "token" | "delete">();
  const [token, setToken] = useState<CreateUserTokenResponse>();
  const [deleted, setDeleted] = useState<number>();
  const { data, error, reload } = useLoad(() => readUsage({ groupBy: "agent", user }, 1), [], REFRESH_MS);
  const view = VIEWS.find(({ show }) => show === query.get("show")) ?? VIEWS[0]!;
  const props = { user, onClose: () => setTask(undefined) };
  return (
    <Page
      title={user}
      subtitle="A user of your application"
      back={{ href: links.sessions(), label: "All sessions" }}
    >
      <div class="row">
        <ForRole least="ROLE_USER">
          <Button icon="plus" onClick={() => setTask("session")}>
            New session
          </Button>
          <Button icon="key" onClick={() => setTask("token")}>
            Make a token…
          </Button>
        </ForRole>
        <a class="button" href={links.usage({ user })}>
          <Icon name="chart" />
          Usage by day
        </a>
        <ForRole least="ROLE_ADMIN">
          <Button icon="trash" onClick={() => setTask("delete")}>
            Delete user…
          </Button>
        </ForRole>
      </div>
      {deleted !== undefined && (
        <div role="alert">
          <Remark tone="good">
            The user is deleted, with {count(deleted, "session")}. Their files and labels are being erased.
          </Remark>
        </div>
      )}
      <h2>Usage so far</h2>
      <ErrorNote error={error} onRetry={reload} />
      {data ? <UsageTotals total={data.total} /> : !error && <Loading />}
      <Tabs
        label="This user's"
        tabs={VIEWS.map(({ label, show }) => ({
          label,
          href: links.user(user, { show }),
          current: show === view.show,
        }))}
      />
      <view.View query={query} user={user} />
      {task === "session" && <NewSession {...props} />}
      {task === "token" && <TokenDialog {...props} onMade={setToken} />}
      {task === "delete" && <DeleteUser {...props} onDeleted={setDeleted} />}
      {token && !task && (
        <Dialog
          title="The token"
          dismiss="Close"
          onConfirm={async () => {}}
          onClose={() => setToken(undefined)}
        >
          <Code label="Token" text={token.token!} whole />
          <p class="muted">
            It is shown only once, and expires {new Date(token.expireTime!).toLocaleString()}. Send it as a
            bearer token.
          </p>
        </Dialog>
      )}
    </Page>
  );
}
