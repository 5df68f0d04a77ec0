import { useState } from "preact/hooks";
import { command, sessionPath } from "../api";
import { ForRole } from "../caller";
import { Attachments } from "../content/Attachments";
import { isWaiting, type TurnStop } from "../log/transcript";
import { links } from "../router";
import { triggerName } from "../timers/words";
import type { Entry, Input, Trigger } from "../types";
import {
  asText,
  Badge,
  Button,
  classes,
  Clock,
  Code,
  dateAndTime,
  Dialog,
  enumWord,
  Field,
  Icon,
} from "../ui";
import { Aside, OPENING_NOTES } from "./marks";

const KINDS = {
  INPUT_KIND_REQUEST: undefined,
  INPUT_KIND_STEER: { label: "Steer", icon: "steer" },
  INPUT_KIND_INJECT: { label: "Injected", icon: "note" },
} as const;

const STATES = {
  INPUT_STATE_ACCEPTED: { label: "Accepted", icon: "clock" },
  INPUT_STATE_APPLIED: { label: "Applied", icon: "check" },
  INPUT_STATE_DISCARDED: { label: "Discarded", icon: "ban" },
  INPUT_STATE_REPLACED: { label: "Replaced by an edit", icon: "refresh" },
} as const;

const LONG_INPUT = 1500;

/** What stands for an input that nobody typed as a message. */
function origin({ approval, plugin, goalRound, compacts }: Input): string | undefined {
  if (approval) {
    const outcome = enumWord(approval.outcome, "APPROVAL_OUTCOME").replace("allowed", "approved");
    return `Pilothouse tells the agent of a parked call: ${outcome}`;
  }
  if (goalRound) return `Round ${goalRound} of the goal, sent by the session itself`;
  if (compacts) return "Compaction requested";
  if (plugin === OPENING_NOTES) return "Notes about the user, given to the agent as reference";
  return plugin && `Context from the plugin ${plugin}`;
}

function TriggerLine({ trigger }: { trigger: Trigger }) {
  const { schedule, byAgent, setTime, dueTime } = trigger;
  const [name, icon] = triggerName(trigger);
  const facts = [
    setTime && `Set ${byAgent ? "by the agent on " : ""}${dateAndTime(setTime)}`,
    dueTime && `Due ${dateAndTime(dueTime)}`,
  ];
  return (
    <p class="row origin">
      <Badge tone="accent" icon={icon}>
        {name}
      </Badge>
      {schedule && <a href={links.schedules(schedule)}>{schedule}</a>}
      {facts.filter(Boolean).join(" · ")}
    </p>
  );
}

function Body({ input, whole }: { input: Input; whole?: boolean }) {
  const { text = "", request } = input;
  const label = origin(input);
  if (label)
    return text ? (
      <Aside label={label}>
        <Code label="Text" text={text} />
      </Aside>
    ) : (
      <p class="origin">{label}</p>
    );
  if (request !== undefined) return <Code label="Typed request" text={asText(request)} whole={whole} />;
  if (text.length > LONG_INPUT) return <Code label="Text" text={text} whole={whole} />;
  return text ? (
    <p class={input.trigger ? "written" : "bubble"} dir="auto">
      {text}
    </p>
  ) : null;
}

interface Props {
  sessionId: string;
  entry: Entry;
}

interface InputProps extends Props {
  queued: boolean;
  /** A search has found it. */
  sought: boolean;
  /** The end of its turn, if that was cancelled before it began. */
  withdrawal?: TurnStop;
}

function withdrawalInWords({ cancelledBy, reason }: TurnStop): string {
  // That one is the server's own, and says nothing more.
  const why = reason && reason !== "its request was removed" ? `: ${reason}` : "";
  return `Withdrawn${cancelledBy ? ` by ${cancelledBy}` : ""}${why}`;
}

export function InputView({ sessionId, entry, queued, sought, withdrawal }: InputProps) {
  const { input, state } = entry.input!;
  const [editing, setEditing] = useState(false);
  const [withdrawing, setWithdrawing] = useState(false);
  const isWithdrawn = withdrawal && state === "INPUT_STATE_DISCARDED";
  const automatic = !!origin(input) || !!input.trigger;
  const kind = queued ? ({ label: "Queued", icon: "queue" } as const) : !automatic && KINDS[input.kind];
  const waits = queued || (isWaiting(entry) && input.kind !== "INPUT_KIND_REQUEST");
  return (
    <article
      class={classes(
        "input",
        enumWord(state, "INPUT_STATE"),
        automatic && "automatic",
        input.trigger && "triggered",
      )}
      aria-label={input.trigger ? triggerName(input.trigger)[0] : "Input"}
    >
      {input.trigger && <TriggerLine trigger={input.trigger} />}
      <Attachments parts={input.images} />
      <Body input={input} whole={sought} />
      {input.context !== undefined && (
        <Aside label="Context">
          <Code label="JSON" text={asText(input.context)} />
        </Aside>
      )}
      {input.answerSchema !== undefined && (
        <Aside label="Answer schema">
          <Code label="JSON Schema" text={asText(input.answerSchema)} />
        </Aside>
      )}
      {!(automatic && state === "INPUT_STATE_APPLIED") && (
        <div class="input-facts">
          <Clock time={entry.time} />
          {kind && (
            <span class="input-kind">
              <Icon name={kind.icon} />
              {kind.label}
            </span>
          )}
          <span class="input-state">
            <Icon name={STATES[state].icon} />
            {isWithdrawn ? withdrawalInWords(withdrawal) : STATES[state].label}
          </span>
          {waits && (
            <ForRole least="ROLE_USER">
              {!automatic && input.request === undefined && (
                <Button small kind="quiet" onClick={() => setEditing(true)}>
                  Edit
                </Button>
              )}
              <Button small kind="quiet" onClick={() => setWithdrawing(true)}>
                {queued ? "Withdraw" : "Remove"}
              </Button>
            </ForRole>
          )}
        </div>
      )}
      {/* These outlast the wait, so that a change that comes too late is refused and not lost. */}
      {withdrawing && (
        <WithdrawDialog sessionId={sessionId} entry={entry} onClose={() => setWithdrawing(false)} />
      )}
      {editing && <EditDialog sessionId={sessionId} entry={entry} onClose={() => setEditing(false)} />}
    </article>
  );
}

function WithdrawDialog({ sessionId, entry, onClose }: Props & { onClose(): void }) {
  const { input } = entry.input!;
  const verb = input.kind === "INPUT_KIND_REQUEST" ? "Withdraw" : "Remove";
  // Unlike a cancel of its turn, this is refused once a step has read it.
  const remove = () => command(sessionPath(sessionId, "inputs", entry.seq), "DELETE");
  return (
    <Dialog
      title={`${verb} this message?`}
      confirm={verb}
      dismiss="Keep it"
      danger
      onConfirm={remove}
      onClose={onClose}
    >
      <Attachments parts={input.images} />
      <Body input={input} />
      <p class="muted">No model will see it. Whatever is running goes on.</p>
    </Dialog>
  );
}

function EditDialog({ sessionId, entry, onClose }: Props & { onClose(): void }) {
  const [text, setText] = useState(entry.input!.input.text ?? "");
  const save = () => command(sessionPath(sessionId, "inputs", entry.seq), { text });
  return (
    <Dialog title="Edit this input" confirm="Save" onConfirm={save} onClose={onClose}>
      <Field label="Text" hint="It keeps its place in the queue.">
        <textarea
          rows={6}
          dir="auto"
          required
          value={text}
          onInput={(event) => setText(event.currentTarget.value)}
        />
      </Field>
    </Dialog>
  );
}
