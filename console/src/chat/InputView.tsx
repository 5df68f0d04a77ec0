import { useState } from "preact/hooks";
import { command, sessionPath } from "../api";
import { ForRole } from "../caller";
import { CancelButton } from "../calls/TurnControls";
import { Attachments } from "../content/Attachments";
import { isWaiting } from "../log/transcript";
import type { Entry, Input } from "../types";
import { asText, Button, classes, Code, Dialog, enumWord, ErrorNote, Field, Icon, useAction } from "../ui";
import { Aside } from "./marks";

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
function origin({ plugin, goalRound, compacts }: Input): string | undefined {
  if (goalRound) return `Round ${goalRound} of the goal, sent by the session itself`;
  if (compacts) return "Compaction requested";
  return plugin && `Context from the plugin ${plugin}`;
}

function Body({ input }: { input: Input }) {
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
  if (request !== undefined) return <Code label="Typed request" text={asText(request)} />;
  if (text.length > LONG_INPUT) return <Code label="Text" text={text} />;
  return text ? (
    <p class="bubble" dir="auto">
      {text}
    </p>
  ) : null;
}

interface Props {
  sessionId: string;
  entry: Entry;
}

export function InputView({ sessionId, entry, queued }: Props & { queued: boolean }) {
  const { input, state } = entry.input!;
  const [editing, setEditing] = useState(false);
  const removing = useAction();
  const remove = () => removing.run(() => command(sessionPath(sessionId, "inputs", entry.seq), "DELETE"));
  const automatic = !!origin(input);
  const kind = queued ? ({ label: "Queued", icon: "queue" } as const) : !automatic && KINDS[input.kind];
  const waits = queued || (isWaiting(entry) && input.kind !== "INPUT_KIND_REQUEST");
  return (
    <article
      class={classes("input", enumWord(state, "INPUT_STATE"), automatic && "automatic")}
      aria-label="Input"
    >
      <Attachments parts={input.images} />
      <Body input={input} />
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
          {kind && (
            <span class="input-kind">
              <Icon name={kind.icon} />
              {kind.label}
            </span>
          )}
          <span class="input-state">
            <Icon name={STATES[state].icon} />
            {STATES[state].label}
          </span>
          {waits && (
            <ForRole least="ROLE_USER">
              {!automatic && input.request === undefined && (
                <Button small kind="quiet" onClick={() => setEditing(true)}>
                  Edit
                </Button>
              )}
              {queued ? (
                <CancelButton sessionId={sessionId} turnId={entry.turnId!} label="Withdraw" />
              ) : (
                <Button small once kind="quiet" busy={removing.busy} onClick={remove}>
                  Remove
                </Button>
              )}
            </ForRole>
          )}
        </div>
      )}
      <ErrorNote error={removing.error} />
      {/* It outlasts the wait, so that an edit that comes too late is refused and not lost. */}
      {editing && <EditDialog sessionId={sessionId} entry={entry} onClose={() => setEditing(false)} />}
    </article>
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
