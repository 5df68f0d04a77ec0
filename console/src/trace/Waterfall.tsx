import { useState } from "preact/hooks";
import { amount } from "../judge/wording";
import { ForkButton } from "../sessions/copies";
import { Badge, classes, duration, Icon, money, roughly } from "../ui";
import { Details, type TurnRef } from "./Details";
import { headline } from "./headlines";
import { bySteps, type Scale, scaleOf } from "./layout";
import { lengthOf, type Period, type Span, type Trace, used } from "./spans";

const GIST_CHARACTERS = 160;

export function Waterfall({ trace, now, turn }: { trace: Trace; now: number; turn: TurnRef }) {
  const scale = scaleOf(trace, now);
  return (
    <div class="card waterfall" onKeyDown={moveBetweenRows}>
      <div class="waterfall-line waterfall-axis" aria-hidden="true">
        <span>Timeline</span>
        <span class="waterfall-track">
          <span>0</span>
          <span>{duration(scale.totalMs)}</span>
        </span>
        <span class="waterfall-time">Took</span>
      </div>
      {bySteps(trace.spans).map(([step, spans]) => (
        <section key={step} aria-label={step ? `Step ${step}` : "Runs"}>
          <header>
            <h2>{step ? `Step ${step}` : "Runs"}</h2>
            <StepUsage spans={spans} />
            {step > 0 && step <= trace.finishedSteps && (
              <ForkButton {...turn} step={step} label={`Fork after step ${step}`} />
            )}
          </header>
          {spans.map((span) => (
            <Row key={`${span.kind} ${span.seq}`} span={span} scale={scale} now={now} turn={turn} />
          ))}
        </section>
      ))}
      <p class="waterfall-legend muted">
        Times are those of the log's commits. Stripes are waits
        {scale.shortened.length > 0 && ", and shaded stretches are drawn shorter than they were"}.
      </p>
    </div>
  );
}

function StepUsage({ spans }: { spans: Span[] }) {
  const { input, output, cost, estimated } = used(spans);
  if (!input && !output) return null;
  return (
    <span class="muted">
      {roughly(amount(input), estimated)} tokens in, {amount(output)} out
      {cost > 0 && `, cost ${money(cost)}`}
    </span>
  );
}

function moveBetweenRows(event: KeyboardEvent): void {
  const rows = [...(event.currentTarget as HTMLElement).querySelectorAll<HTMLElement>(".waterfall-row")];
  const at = rows.indexOf(event.target as HTMLElement);
  const to = { ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: rows.length - 1 }[event.key];
  if (at < 0 || to === undefined) return;
  event.preventDefault();
  rows[to]?.focus();
}

function Row({ span, scale, now, turn }: { span: Span; scale: Scale; now: number; turn: TurnRef }) {
  const [open, setOpen] = useState(false);
  const { icon, name, gist, tone, badge } = headline(span);
  const across = ({ start, end }: Period) => ({
    left: `${scale.at(start) * 100}%`,
    right: `${(1 - scale.at(Math.max(start, end ?? now))) * 100}%`,
  });
  return (
    <div class={classes("waterfall-item", open && "open")}>
      <button
        type="button"
        class="waterfall-line waterfall-row"
        aria-expanded={open}
        onClick={() => setOpen(!open)}
      >
        <span class="waterfall-name">
          <Icon name="right" />
          <Icon name={icon} />
          <strong class="truncate">{name}</strong>{" "}
          <span class="waterfall-gist truncate muted">
            <bdi>{gist?.slice(0, GIST_CHARACTERS)}</bdi>
          </span>{" "}
          {badge && <Badge tone={badge[1]}>{badge[0]}</Badge>}
        </span>
        <span class="waterfall-track">
          {scale.shortened.map((wait) => (
            <b key={wait.start} style={across(wait)} />
          ))}
          <i
            class={classes(
              `tone-${tone}`,
              (span.kind === "hold" || span.kind === "input") && "wait",
              !span.end && "going",
            )}
            style={across(span)}
          />
          {span.kind === "call" &&
            span.waits.map((wait) => <i key={wait.start} class="tone-warn wait" style={across(wait)} />)}
        </span>{" "}
        <span class="waterfall-time">{duration(lengthOf(span, now))}</span>
      </button>
      {open && (
        <div class="waterfall-details stack" role="group" aria-label={`Details of ${name}`}>
          <Details span={span} turn={turn} />
        </div>
      )}
    </div>
  );
}
