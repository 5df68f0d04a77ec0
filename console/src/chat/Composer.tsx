import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { ApiError, asApiError, command, newKey, sessionPath } from "../api";
import { Attachments, IMAGE_TYPES, readImages } from "../content/Attachments";
import { typedObject } from "../content/json";
import type { LiveTurn } from "../log/conversation";
import { useKept } from "../personal";
import type { AgentSummary, Attachment } from "../types";
import {
  asText,
  Button,
  Code,
  count,
  Dialog,
  ErrorNote,
  Field,
  Icon,
  type IconName,
  minuteOf,
  Segments,
  useAction,
} from "../ui";
import { Aside } from "./marks";

const onTouchScreen = () => matchMedia("(pointer: coarse)").matches;

const MAX_INPUT_BYTES = 512 * 1024;
const TOO_LARGE = new ApiError("TOO_LARGE", "A message may hold at most 512 KiB.", "Shorten it.");
const UNCONFIRMED = new ApiError(
  "UNAVAILABLE",
  "The server has not confirmed this message.",
  "Send it again: it will not be stored twice.",
);

const OVERTAKEN = new ApiError(
  "KEY_CONFLICT",
  "An earlier try had arrived after all, and took effect as it was sent then.",
  "The message was not sent a second time.",
);

const NOT_LATER = new ApiError(
  "INVALID",
  "The time to send it is missing, or has passed.",
  "Choose a later one.",
);
const HOUR_MS = 3_600_000;

const isToCome = (at = "") => Date.parse(at) > Date.now();

function commandFor({ text, at, intent: { mode, turnId } }: Attempt): [route: string[], body: object] {
  if (mode === "later") return [["turns"], { text, at: new Date(at!).toISOString() }];
  if (mode === "steer") return [["turns", turnId!, "steer"], { text }];
  return mode === "inject" ? [["inputs", "inject"], { text }] : [["turns"], { text, replacesTurnId: turnId }];
}

interface Props {
  sessionId: string;
  agent?: AgentSummary;
  turn?: LiveTurn;
  /** How many calls wait for a person. */
  pending: number;
  /** How many turns wait behind the live one. */
  queued: number;
  /** Only its parent may start a turn in it. */
  isChild: boolean;
  onSent(): void;
}

export function Composer({ sessionId, agent, turn, pending, queued, isChild, onSent }: Props) {
  const [draft, update] = useDraft(sessionId);
  const [extras, updateExtras] = useExtras(sessionId);
  const isTyped = extras.typed || !!extras.schema;
  const [optionsOpen, setOptionsOpen] = useState(false);
  const [confirming, setConfirming] = useState(false);
  const [overtaken, setOvertaken] = useState(false);
  const sending = useAction();
  const box = useRef<HTMLTextAreaElement>(null);
  const takesImages = !isChild && !agent?.decides && !agent?.isWorkflow;
  const begun = !!draft.text || extras.images.length > 0;
  const choices = choicesFor(turn, pending > 0, isChild).filter(
    (each) => !(hasExtras(extras) || agent?.isWorkflow) || (each !== STEER && each !== INJECT),
  );
  // The turn can change while one types. A message is then sent as it was meant, or not until one chooses again.
  const { intent } = draft;
  const meant = choices.find(({ value }) => sameIntent(intentOf(value, turn), intent));
  const choice = meant ?? (begun && intent ? undefined : choices[0]);
  const unconfirmed = draft.attempt?.text === draft.text ? draft.attempt : undefined;
  // A repeat is the same command, even if the turn that it steered has ended since.
  const isRepeat = !!unconfirmed && sameIntent(unconfirmed.intent, intent);
  const sendable = (!!draft.text.trim() || extras.images.length > 0) && (!!choice || isRepeat);

  useLayoutEffect(() => {
    if (begun && !intent) update((now) => ({ ...now, intent: intentOf(choice!.value, turn) }));
    if (!begun && intent && !(draft.picked && meant))
      update((now) => ({ ...now, intent: undefined, picked: false }));
    if (choice !== REPLACE) setConfirming(false);
  });
  // On a phone, focus would cover the conversation with the keyboard.
  useLayoutEffect(() => void (onTouchScreen() || box.current!.focus()), []);
  useLayoutEffect(() => {
    box.current!.style.height = "auto";
    box.current!.style.height = `${box.current!.scrollHeight}px`;
  }, [draft.text]);

  function changeExtras(change: (now: Extras) => Partial<Extras>): void {
    updateExtras((now) => ({ ...now, ...change(now) }));
    // It is another message now, and needs a key of its own.
    update((now) => ({ ...now, attempt: undefined }));
  }

  function choose(mode: Mode): void {
    const at = mode === "later" && !isToCome(draft.at) ? minuteOf(Date.now() + HOUR_MS) : draft.at;
    update((now) => ({ ...now, intent: intentOf(mode, turn), picked: true, at }));
  }

  function attach(files: File[]): void {
    void sending.run(async () => {
      const added = await readImages(files, extras.images);
      changeExtras(({ images }) => ({ images: [...images, ...added] }));
    });
  }

  function takeFiles(event: Event, from: DataTransfer | null): void {
    // A copy from a spreadsheet or a document has a picture of itself beside its text.
    if (
      !from?.files.length ||
      (event.type === "paste" && from.types.includes("text/html") && from.getData("text/plain"))
    )
      return;
    event.preventDefault();
    if (takesImages) attach([...from.files]);
  }

  async function send() {
    if (new Blob([draft.text]).size > MAX_INPUT_BYTES) throw TOO_LARGE;
    // The server would take a time that has passed as now.
    if (intent!.mode === "later" && !(isRepeat && draft.at === unconfirmed.at) && !isToCome(draft.at))
      throw NOT_LATER;
    const sent = draft.text;
    // The key stays even for another intent: if the earlier try did arrive, this one is then refused.
    const attempt: Attempt = { key: unconfirmed?.key ?? newKey(), text: sent, intent: intent!, at: draft.at };
    const [route, body] = commandFor(attempt);
    const fields = fieldsOf(extras, sent);
    update((now) => ({ ...now, attempt }));
    setOvertaken(false);
    try {
      await command(sessionPath(sessionId, ...route), { ...body, ...fields }, attempt.key);
    } catch (error) {
      const { transient, reason } = asApiError(error);
      if (transient) return;
      update((now) => ({ ...now, attempt: undefined }));
      if (reason !== "KEY_CONFLICT") throw error;
      setOvertaken(true);
    }
    // Whatever was typed in the meantime stays.
    update((now) =>
      now.text === sent
        ? { text: "" }
        : {
            intent: now.intent,
            at: now.at,
            text: now.text.startsWith(sent) ? now.text.slice(sent.length) : now.text,
          },
    );
    updateExtras((now) => ({
      ...now,
      images: now.images.filter((image) => !extras.images.includes(image)),
      schema: now.schema === extras.schema ? "" : now.schema,
    }));
    setOptionsOpen(false);
    onSent();
  }

  function submit(event: Event) {
    event.preventDefault();
    if (!sendable || sending.busy) return;
    if (choice === REPLACE && !isRepeat) setConfirming(true);
    else void sending.run(send);
  }

  function onKeyDown(event: KeyboardEvent) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    // A phone's keyboard has no Shift+Enter, so there Enter starts a line.
    if (!onTouchScreen() || event.ctrlKey || event.metaKey) submit(event);
  }

  return (
    <>
      <form class="stack tight" aria-label="Composer" onSubmit={submit}>
        <ErrorNote error={unconfirmed && !sending.busy ? UNCONFIRMED : sending.error} />
        {overtaken && !begun && <ErrorNote error={OVERTAKEN} />}
        {!choice && !isRepeat && !sending.busy && (
          <div class="note tone-warn" role="alert">
            <Icon name="alert" />
            <p>
              <strong>{lapse(intent!, turn)}</strong> Choose how to send it.
            </p>
          </div>
        )}
        <div
          class="composer"
          onPaste={(event) => takeFiles(event, event.clipboardData)}
          onDrop={(event) => takeFiles(event, event.dataTransfer)}
          onDragOver={(event) => event.dataTransfer?.types.includes("Files") && event.preventDefault()}
        >
          {(optionsOpen || isTyped) && (
            <JsonOptions
              agent={agent}
              extras={extras}
              onChange={(change) => {
                setOptionsOpen(true);
                changeExtras(() => change);
              }}
            />
          )}
          <Attachments
            parts={extras.images}
            onRemove={(place) => changeExtras(({ images }) => ({ images: images.toSpliced(place, 1) }))}
          />
          <textarea
            ref={box}
            rows={1}
            dir="auto"
            aria-label="Message"
            aria-describedby="composer-hint"
            placeholder={
              choice === STEER
                ? "Steer the agent…"
                : choice === INJECT
                  ? "Add background…"
                  : extras.typed
                    ? "A JSON object…"
                    : "Message the agent…"
            }
            value={draft.text}
            onInput={({ currentTarget: { value } }) => update((now) => ({ ...now, text: value }))}
            onKeyDown={onKeyDown}
          />
          {choice === LATER && (
            <label class="composer-time">
              Send at
              <input
                type="datetime-local"
                max="9999-12-31T23:59"
                defaultValue={draft.at}
                onInput={({ currentTarget: { value } }) => update((now) => ({ ...now, at: value }))}
              />
            </label>
          )}
          <div class="composer-bar">
            <Segments label="Send as" value={choice?.value} options={choices} onChange={choose} />
            <span id="composer-hint" class="composer-hint">
              {choice?.hint}
            </span>
            <span class="composer-tools">
              {takesImages && <AttachButton onFiles={attach} />}
              {!isChild && (
                <Button
                  kind="quiet"
                  small
                  icon="braces"
                  label="Typed request or answer"
                  disabled={isTyped}
                  onClick={() => setOptionsOpen(!optionsOpen)}
                />
              )}
              <Button
                submit
                kind="primary"
                icon="send"
                label="Send"
                busy={sending.busy}
                disabled={!sendable}
              />
            </span>
          </div>
        </div>
      </form>
      {confirming && (
        <Dialog
          title="Replace this turn?"
          confirm="Replace"
          dismiss="Keep it"
          danger
          onConfirm={async () => void sending.run(send)}
          onClose={() => setConfirming(false)}
        >
          <p class="muted">
            It is cancelled for good{pending > 0 && `, with the ${count(pending, "call")} that it waits on`}.
            What its tools have done stays done. Your message runs next
            {queued > 0 && `, ahead of ${count(queued, "queued turn")}`}.
          </p>
        </Dialog>
      )}
    </>
  );
}

// The ways in which a message can be sent, by the state of the turn.

interface Choice {
  value: Mode;
  label: string;
  icon: IconName;
  hint: string;
}

const MESSAGE: Choice = { value: "submit", label: "Message", icon: "chat", hint: "Starts a turn" };
const QUEUE: Choice = {
  value: "submit",
  label: "Queue",
  icon: "queue",
  hint: "Runs after this turn ends",
};
const STEER: Choice = {
  value: "steer",
  label: "Steer",
  icon: "steer",
  hint: "Corrects this turn at its next step",
};
const INJECT: Choice = {
  value: "inject",
  label: "Inject",
  icon: "note",
  hint: "Adds background for the next step, and starts none",
};
const REPLACE: Choice = {
  value: "replace",
  label: "Replace",
  icon: "refresh",
  hint: "Cancels this turn, and runs next",
};
const LATER: Choice = {
  value: "later",
  label: "Later",
  icon: "clock",
  hint: "Sets a timer, while other turns go on",
};

/** The default comes first. */
function choicesFor(turn: LiveTurn | undefined, pending: boolean, isChild: boolean): [Choice, ...Choice[]] {
  if (isChild) return turn?.status === "TURN_STATUS_RUNNING" ? [STEER, INJECT] : [INJECT];
  if (!turn) return [MESSAGE, INJECT, LATER];
  if (turn.status === "TURN_STATUS_RUNNING") return [STEER, QUEUE, INJECT, LATER];
  return pending ? [QUEUE, REPLACE, INJECT, LATER] : [REPLACE, QUEUE, INJECT, LATER];
}

const intentOf = (mode: Mode, turn?: LiveTurn): Intent =>
  mode === "steer" || mode === "replace" ? { mode, turnId: turn?.turnId } : { mode };

const sameIntent = (one?: Intent, other?: Intent) =>
  one?.mode === other?.mode && one?.turnId === other?.turnId;

/** Why a message can no longer be sent as it was meant. */
function lapse({ mode, turnId }: Intent, turn: LiveTurn | undefined): string {
  const isLive = turnId === turn?.turnId;
  const running = turn?.status === "TURN_STATUS_RUNNING";
  if (mode === "replace") return `The turn that this was to replace has ${isLive ? "gone on" : "ended"}.`;
  if (mode === "steer" && !(isLive && running))
    return `The turn that this was to steer has ${isLive ? "stopped" : "ended"}.`;
  return `${mode === "steer" ? "A steer" : "Injected text"} cannot carry images, a typed request or a schema.`;
}

// The composer's controls for images, typed requests and answer schemas.

/** The fields that they add to a request, or replace in it. */
const fieldsOf = ({ images, schema, typed }: Extras, text: string) => ({
  ...(images.length > 0 && { images }),
  ...(schema.trim() && { answerSchema: typedObject(schema, "The answer schema") }),
  ...(typed && { text: "", request: typedObject(text, "The request") }),
});

function AttachButton({ onFiles }: { onFiles(files: File[]): void }) {
  const picker = useRef<HTMLInputElement>(null);
  return (
    <>
      <Button kind="quiet" small icon="image" label="Attach images" onClick={() => picker.current!.click()} />
      <input
        ref={picker}
        type="file"
        hidden
        multiple
        accept={IMAGE_TYPES.join()}
        onChange={({ currentTarget }) => {
          onFiles([...currentTarget.files!]);
          // So that the same file can be picked again.
          currentTarget.value = "";
        }}
      />
    </>
  );
}

function JsonOptions({
  agent,
  extras,
  onChange,
}: {
  agent?: AgentSummary;
  extras: Extras;
  onChange(change: Partial<Extras>): void;
}) {
  return (
    <div class="composer-options stack tight">
      <label class="check">
        <input
          type="checkbox"
          checked={extras.typed}
          onChange={(event) => onChange({ typed: event.currentTarget.checked })}
        />
        Send a JSON object as a typed request
      </label>
      {extras.typed && agent?.requestSchema !== undefined && (
        <Aside label="What the agent takes">
          <Code label="Request schema" text={asText(agent.requestSchema)} />
        </Aside>
      )}
      <Field label="Answer schema" hint="Optional. A JSON Schema that the answer must fit.">
        <textarea
          class="mono"
          rows={3}
          spellcheck={false}
          value={extras.schema}
          onInput={(event) => onChange({ schema: event.currentTarget.value })}
        />
      </Field>
    </div>
  );
}

type Mode = "submit" | "steer" | "inject" | "replace" | "later";

/** How a message is meant to be sent. A steer and a replacement are meant for one turn. */
interface Intent {
  mode: Mode;
  turnId?: string;
}

/** A command whose fate is not known. Sending it again under its key cannot store it twice. */
interface Attempt {
  key: string;
  text: string;
  intent: Intent;
  at?: string;
}

interface Draft {
  text: string;
  /** Fixed when the message is begun. After that only the user changes it. */
  intent?: Intent;
  /** The user chose the intent, so it stays while the box is empty. */
  picked?: boolean;
  /** When to send it, in the user's time zone, if it is meant for later. */
  at?: string;
  attempt?: Attempt;
}

/** What only a request can carry. It is kept apart from the text, so that no keystroke stores the images again. */
interface Extras {
  images: Attachment[];
  /** As typed. */
  schema: string;
  /** The text is a JSON object, and is sent as a typed request. */
  typed: boolean;
}

const hasExtras = ({ images, schema, typed }: Extras) => images.length > 0 || !!schema.trim() || typed;

/** What is typed into a session's composer. */
const useDraft = (sessionId: string) =>
  useKept<Draft>(`pilothouse.draft.${sessionId}`, { text: "" }, (draft) => draft.text || draft.attempt);

const useExtras = (sessionId: string) =>
  useKept<Extras>(`pilothouse.extras.${sessionId}`, { images: [], schema: "", typed: false }, hasExtras);
