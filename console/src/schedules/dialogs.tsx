import { useId, useState } from "preact/hooks";
import { useAgents } from "../agents/useAgents";
import { command, newKey } from "../api";
import { go, links } from "../router";
import { METADATA_HINT, typedMetadata } from "../sessions/metadata";
import type { Schedule } from "../types";
import { Dialog, ErrorNote, Field } from "../ui";
import { MISSES, OVERLAPS, schedulePath } from "./parts";

const CRONS = {
  "0 * * * *": "Every hour",
  "0 9 * * *": "Every day at 09:00",
  "0 9 * * MON-FRI": "Weekdays at 09:00",
  "0 9 * * MON": "Mondays at 09:00",
  "0 9 1 * *": "The first of the month at 09:00",
};

const formOf = (schedule?: Schedule) => ({
  name: schedule?.name ?? "",
  cron: schedule?.cron ?? "",
  timeZone: schedule?.timeZone ?? Intl.DateTimeFormat().resolvedOptions().timeZone,
  agent: schedule?.agent ?? "",
  text: schedule?.text ?? "",
  session: schedule?.session ?? "",
  overlap: schedule?.overlap ?? "skip",
  missed: schedule?.missed ?? "once",
  user: "",
  metadata: "",
});

type Form = ReturnType<typeof formOf>;

const options = (labels: Record<string, string>) =>
  Object.entries(labels).map(([value, label]) => (
    <option key={value} value={value}>
      {label}
    </option>
  ));

/** Edits a schedule, or without one makes a new one. */
export function ScheduleDialog({ schedule, onClose }: { schedule?: Schedule; onClose(): void }) {
  const agents = useAgents();
  const [opened] = useState(() => formOf(schedule));
  const [form, setForm] = useState(opened);
  const [crons, zones] = [useId(), useId()];
  const bound = (name: keyof Form) => ({
    value: form[name],
    onInput: ({ currentTarget: { value } }: { currentTarget: { value: string } }) =>
      setForm((before) => ({ ...before, [name]: value })),
  });
  const line = (name: keyof Form) =>
    ({ ...bound(name), autocomplete: "off", autocapitalize: "off" }) as const;
  const names = [opened.agent, ...(agents.data ?? []).map(({ name }) => name)].filter(Boolean);

  async function save() {
    // An edit sends only what it changes, and so keeps what someone else has changed meanwhile.
    const given = Object.entries(form)
      .filter(([name, value]) => !schedule || value !== opened[name as keyof Form])
      .map(([name, value]) => [name, name === "text" ? value : value.trim()]);
    const fields = Object.fromEntries(given);
    if (schedule) return command(schedulePath(schedule.name, "update"), fields);
    await command("/schedules", { ...fields, metadata: typedMetadata(form.metadata) });
    go(links.schedules(fields.name));
  }

  return (
    <Dialog
      title={schedule ? `Edit ${schedule.name}` : "New schedule"}
      confirm={schedule ? "Save" : "Create schedule"}
      wide
      onConfirm={save}
      onClose={onClose}
    >
      <div class="field-pairs">
        {!schedule && (
          <Field label="Name" hint="Letters, digits, _ and -">
            <input required maxLength={64} {...line("name")} />
          </Field>
        )}
        <Field label="Agent">
          <select {...bound("agent")}>
            {!opened.agent && <option value="">{form.session ? "The session's own" : "The default"}</option>}
            {options(Object.fromEntries(names.map((name) => [name, name])))}
          </select>
        </Field>
      </div>
      <ErrorNote error={agents.error} onRetry={agents.reload} />
      <div class="field-pairs">
        <Field label="Cron" hint="Minute, hour, day, month, weekday">
          <input required class="mono" placeholder="0 9 * * MON-FRI" list={crons} {...line("cron")} />
        </Field>
        <Field label="Time zone">
          <input required list={zones} {...line("timeZone")} />
        </Field>
      </div>
      <datalist id={crons}>{options(CRONS)}</datalist>
      <datalist id={zones}>
        {Intl.supportedValuesOf("timeZone").map((zone) => (
          <option key={zone} value={zone} />
        ))}
      </datalist>
      <Field label="Text" hint="What the agent is sent each time">
        <textarea required rows={3} dir="auto" {...bound("text")} />
      </Field>
      <Field label="Standing session" hint="Optional. Without a name or an id, each firing starts a new one.">
        <input maxLength={200} {...line("session")} />
      </Field>
      {!schedule && (
        <div class="field-pairs">
          <Field label="User" hint="Optional">
            <input maxLength={200} {...line("user")} />
          </Field>
          <Field label="Metadata" hint="Optional">
            <input placeholder={METADATA_HINT} {...line("metadata")} />
          </Field>
        </div>
      )}
      <div class="field-pairs">
        <Field label="While its last turn is under way">
          <select {...bound("overlap")}>{options(OVERLAPS)}</select>
        </Field>
        <Field label="Times missed in an outage">
          <select {...bound("missed")}>{options(MISSES)}</select>
        </Field>
      </div>
    </Dialog>
  );
}

export function DeleteSchedule({ name, onClose }: { name: string; onClose(): void }) {
  const [key] = useState(newKey);
  const remove = () => command(schedulePath(name), "DELETE", key).then(() => go(links.schedules()));
  return (
    <Dialog title="Delete this schedule?" confirm="Delete" danger onConfirm={remove} onClose={onClose}>
      <p class="muted">
        <strong>{name}</strong> and its list of firings will be gone for good. Its sessions stay, and their
        turns go on.
      </p>
    </Dialog>
  );
}
