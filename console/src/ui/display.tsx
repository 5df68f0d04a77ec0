import type { ComponentChildren } from "preact";
import { useEffect, useState } from "preact/hooks";
import type { ApiError } from "../api";
import type { TurnStatus } from "../types";
import { Button, classes, CopyButton } from "./controls";
import { ago, count, dateAndTime, moment, period, sentence, timeOfDay } from "./format";
import { Icon, type IconName } from "./Icon";

export type Tone = "neutral" | "accent" | "good" | "warn" | "bad";

export function Badge({
  tone = "neutral",
  icon,
  children,
}: {
  tone?: Tone;
  icon?: IconName;
  children: ComponentChildren;
}) {
  return (
    <span class={`badge tone-${tone}`}>
      {icon && <Icon name={icon} />}
      {children}
    </span>
  );
}

export const STATUSES: Record<TurnStatus, [string, Tone, IconName]> = {
  TURN_STATUS_QUEUED: ["Queued", "neutral", "clock"],
  TURN_STATUS_RUNNING: ["Running", "accent", "spinner"],
  TURN_STATUS_SUSPENDED: ["Waiting", "warn", "clock"],
  TURN_STATUS_INTERRUPTED: ["Stopped", "warn", "pause"],
  TURN_STATUS_FAILED: ["Failed", "bad", "alert"],
  TURN_STATUS_COMPLETED: ["Completed", "good", "check"],
  TURN_STATUS_CANCELLED: ["Cancelled", "neutral", "ban"],
  TURN_STATUS_REJECTED: ["Rejected", "bad", "ban"],
};

export function StatusBadge({ status }: { status?: TurnStatus }) {
  if (!status) return <Badge>New</Badge>;
  const [word, tone, icon] = STATUSES[status];
  return (
    <Badge tone={tone} icon={icon}>
      {word}
    </Badge>
  );
}

export function Time({ time }: { time: string }) {
  return (
    <time dateTime={time} title={new Date(time).toLocaleString()}>
      {ago(time)}
    </time>
  );
}

/** A time to come, and how far off it is. */
export function Due({ time }: { time: string }) {
  const [, tick] = useState({});
  const seconds = (Date.parse(time) - Date.now()) / 1000;
  useEffect(() => {
    const timer = setTimeout(() => tick({}), seconds < 180 ? 1000 : 30_000);
    return () => clearTimeout(timer);
  });
  return (
    <time dateTime={time} title={moment(time)}>
      {dateAndTime(time)} ({seconds < 1 ? "now" : `in ${period(seconds)}`})
    </time>
  );
}

/** The time of day, where the date is shown nearby. */
export function Clock({ time }: { time?: string }) {
  if (!time) return null;
  return (
    <time class="clock" dateTime={time} title={moment(time)}>
      {timeOfDay(time)}
    </time>
  );
}

interface PageProps {
  title: string;
  subtitle?: ComponentChildren;
  back?: { href: string; label: string };
  actions?: ComponentChildren;
  children?: ComponentChildren;
}

export function PageHeader({ title, subtitle, back, actions }: PageProps) {
  useEffect(() => void (document.title = `${title} · Pilothouse`), [title]);
  return (
    <header class="page-header">
      {back && (
        <a class="button quiet square" href={back.href} aria-label={back.label} title={back.label}>
          <Icon name="left" />
        </a>
      )}
      <div class="page-heading">
        <h1 dir="auto">{title}</h1>
        {subtitle && <div class="page-subtitle">{subtitle}</div>}
      </div>
      {actions && <div class="row">{actions}</div>}
    </header>
  );
}

/** A scrolling page with a heading. */
export function Page({ children, ...header }: PageProps) {
  return (
    <div class="page">
      <PageHeader {...header} />
      {children}
    </div>
  );
}

export function Empty({
  icon,
  title,
  children,
}: {
  icon: IconName;
  title: string;
  children?: ComponentChildren;
}) {
  return (
    <div class="empty">
      <span class="empty-icon">
        <Icon name={icon} />
      </span>
      <h2>{title}</h2>
      {children}
    </div>
  );
}

export function Loading({ label = "Loading" }: { label?: string }) {
  return (
    <div class="loading" role="status">
      <span class="visually-hidden">{label}</span>
      <i />
      <i />
      <i />
    </div>
  );
}

export function ErrorNote({ error, onRetry }: { error?: ApiError; onRetry?(): void }) {
  if (!error) return null;
  return (
    <div class="note tone-bad" role="alert">
      <Icon name="alert" />
      <p>
        <strong>{sentence(error.message)}</strong> {sentence(error.wayOut)}
      </p>
      {onRetry && (
        <Button small onClick={onRetry}>
          Try again
        </Button>
      )}
    </div>
  );
}

const FOLD_LINES = 12;
const FOLD_CHARACTERS = 1500;

/** Preformatted text. Unless `whole`, a long one shows its start until the reader asks for the rest. */
export function Code({ text, label, whole }: { text: string; label: string; whole?: boolean }) {
  const [open, setOpen] = useState(false);
  const start = text.slice(0, FOLD_CHARACTERS).split("\n", FOLD_LINES).join("\n");
  const long = !whole && start.length < text.trimEnd().length;
  return (
    <div class={classes("code", long && !open && "folded")}>
      <div class="code-bar">
        <span>{label}</span>
        <CopyButton text={text} label={`Copy ${label.toLowerCase()}`} />
      </div>
      <pre tabIndex={open ? 0 : undefined} class={classes(open && "scrolls")}>
        <code>{long && !open ? start : text}</code>
      </pre>
      {long && (
        <button type="button" class="code-more" aria-expanded={open} onClick={() => setOpen(!open)}>
          {open ? "Show less" : `Show all ${count(text.length, "character")}`}
        </button>
      )}
    </div>
  );
}
