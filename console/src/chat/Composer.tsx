import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { ApiError, asApiError, command, newKey, sessionPath } from "../api";
import { Attachments } from "../content/Attachments";
import { readImages } from "../content/images";
import type { LiveTurn } from "../log/conversation";
import type { Agent } from "../types";
import { Button, ErrorNote, Segments, useAction } from "../ui";
import { choicesFor, INJECT, QUEUE, REPLACE, STEER } from "./choices";
import { AttachButton, fieldsOf, JsonOptions } from "./extras";
import { type Attempt, type Extras, hasExtras, useDraft, useExtras } from "./useDraft";

const onTouchScreen = () => matchMedia("(pointer: coarse)").matches;

const MAX_INPUT_BYTES = 512 * 1024;
const TOO_LARGE = new ApiError("TOO_LARGE", "A message may hold at most 512 KiB.", "Shorten it.");
const UNCONFIRMED = new ApiError(
  "UNAVAILABLE",
  "The server has not confirmed this message.",
  "Send it again: it will not be stored twice.",
);

interface Props {
  sessionId: string;
  agent?: Agent;
  turn?: LiveTurn;
  /** Some call waits for a person. */
  pending: boolean;
  /** Only its parent may start a turn in it. */
  isChild: boolean;
  onSent(): void;
}

export function Composer({ sessionId, agent, turn, pending, isChild, onSent }: Props) {
  const [draft, update] = useDraft(sessionId);
  const [extras, updateExtras] = useExtras(sessionId);
  const isTyped = extras.typed || !!extras.schema;
  const [optionsOpen, setOptionsOpen] = useState(false);
  const sending = useAction();
  const box = useRef<HTMLTextAreaElement>(null);
  const takesImages = !isChild && !agent?.decides;
  const begun = !!draft.text || extras.images.length > 0;
  const sendable = !!draft.text.trim() || extras.images.length > 0;
  const choices = choicesFor(turn, pending, isChild).filter(
    (each) => !hasExtras(extras) || (each !== STEER && each !== INJECT),
  );
  // A turn can stop or fail while one types. What was meant as a steer must not then cancel it.
  const usual = choices[0] === REPLACE && begun && draft.begunAs !== "replace" ? QUEUE : choices[0]!;
  const choice = choices.find(({ value }) => value === draft.mode) ?? usual;
  const unconfirmed = draft.attempt?.body.text === draft.text ? draft.attempt : undefined;

  // On a phone, focus would cover the conversation with the keyboard.
  useLayoutEffect(() => void (onTouchScreen() || box.current!.focus()), []);
  useLayoutEffect(() => {
    box.current!.style.height = "auto";
    box.current!.style.height = `${box.current!.scrollHeight}px`;
  }, [draft.text]);

  function changeExtras(change: (now: Extras) => Partial<Extras>): void {
    updateExtras((now) => ({ ...now, ...change(now) }));
    // It is another message now, and needs a key of its own.
    update((now) => ({ ...now, attempt: undefined, begunAs: begun ? now.begunAs : choice.value }));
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

  function newAttempt(): Attempt {
    const { value: mode } = choice;
    const route =
      mode === "steer"
        ? ["turns", turn!.turnId, "steer"]
        : mode === "inject"
          ? ["inputs", "inject"]
          : ["turns"];
    return {
      key: newKey(),
      path: sessionPath(sessionId, ...route),
      body: { text: draft.text, ...(mode === "replace" && { supersede: true }) },
    };
  }

  async function send() {
    if (new Blob([draft.text]).size > MAX_INPUT_BYTES) throw TOO_LARGE;
    const fields = fieldsOf(extras, draft.text);
    // A repeat is the same command, even if the turn that it steered has ended since.
    const attempt = unconfirmed ?? newAttempt();
    const sent = attempt.body.text;
    update((now) => ({ ...now, attempt }));
    try {
      await command(attempt.path, { ...attempt.body, ...fields }, attempt.key);
    } catch (error) {
      if (asApiError(error).transient) return;
      update((now) => ({ ...now, attempt: undefined }));
      throw error;
    }
    // Whatever was typed in the meantime stays.
    update((now) =>
      now.text === sent
        ? { text: "" }
        : { mode: now.mode, text: now.text.startsWith(sent) ? now.text.slice(sent.length) : now.text },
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
    if (sendable) void sending.run(send);
  }

  function onKeyDown(event: KeyboardEvent) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    // A phone's keyboard has no Shift+Enter, so there Enter starts a line.
    if (!onTouchScreen() || event.ctrlKey || event.metaKey) submit(event);
  }

  return (
    <form class="stack tight" aria-label="Composer" onSubmit={submit}>
      <ErrorNote error={unconfirmed && !sending.busy ? UNCONFIRMED : sending.error} />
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
          onInput={({ currentTarget: { value } }) =>
            update((now) => ({ ...now, text: value, begunAs: begun ? now.begunAs : choice.value }))
          }
          onKeyDown={onKeyDown}
        />
        <div class="composer-bar">
          <Segments
            label="Send as"
            value={choice.value}
            options={choices}
            onChange={(mode) => update((now) => ({ ...now, mode }))}
          />
          <span id="composer-hint" class="composer-hint">
            {choice.hint}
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
            <Button submit kind="primary" icon="send" label="Send" busy={sending.busy} disabled={!sendable} />
          </span>
        </div>
      </div>
    </form>
  );
}
