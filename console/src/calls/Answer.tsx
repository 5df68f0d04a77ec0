// What the forms of all pending actions share: sending the answer, and learning if another came first.
import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { asApiError, command, sessionPath } from "../api";
import { useCaller } from "../caller";
import { owner } from "../personal";
import type { PendingAction } from "../types";
import { ErrorNote, Field, useAction } from "../ui";
import { type Given, noteRefused, noteUnfinished } from "./LateAnswers";

export interface FormProps {
  sessionId: string;
  action: PendingAction;
}

interface AnswerProps extends FormProps {
  route?: string[];
  /** The user has chosen an answer, whether or not they have typed anything. */
  begun?: boolean;
  body(fields: Record<string, string>): Given;
  /** Throws if the answer cannot be sent as it stands. */
  check?(): Promise<void>;
  onSent?(): void;
  /** The refusal belongs by the buttons, where the user is looking. */
  children(busy: boolean, refusal: ComponentChildren): ComponentChildren;
}

export function Answer({ sessionId, action, route = [], begun, body, check, onSent, children }: AnswerProps) {
  const sending = useAction();
  const form = useRef<HTMLFormElement>(null);
  const name = useCaller()?.name;
  // Someone else can settle the action, and so take this form away, at any point of answering it.
  const progress = useRef<{ given?: Given; unconfirmed?: Given; sent?: boolean; gone?: boolean }>({}).current;
  const fields = () => Object.fromEntries(new FormData(form.current!)) as Record<string, string>;
  const checkFate = (given: Given) => noteUnfinished(sessionId, action, given, name).catch(() => {});

  function keepAnswer() {
    progress.given = begun || Object.values(fields()).some(Boolean) ? body(fields()) : undefined;
  }
  useLayoutEffect(keepAnswer);
  useLayoutEffect(
    () => () => {
      progress.gone = true;
      const given = progress.given ?? progress.unconfirmed;
      if (given && !progress.sent) void checkFate(given);
    },
    [],
  );

  async function send(given: Given) {
    // The form is about to go, and the keyboard should stay near where it was.
    const [element, anchor] = [form.current!, form.current!.closest<HTMLElement>(".thread .tool, main")];
    const sender = owner.value;
    await check?.();
    if (sender !== owner.value) return;
    progress.sent = true;
    try {
      await command(sessionPath(sessionId, "actions", action.requestId, ...route), given);
    } catch (error) {
      if (sender !== owner.value) return;
      if (asApiError(error).reason === "UNKNOWN_REQUEST") return noteRefused(sessionId, action, given);
      Object.assign(progress, { sent: false, unconfirmed: given });
      if (progress.gone) void checkFate(given);
      throw error;
    }
    onSent?.();
    if (element.contains(document.activeElement) || document.activeElement === document.body)
      anchor?.focus({ preventScroll: true });
  }

  function submit(event: SubmitEvent) {
    event.preventDefault();
    void sending.run(() => send(body(fields())));
  }

  return (
    <form ref={form} class="action-form" onInput={keepAnswer} onSubmit={submit}>
      {children(sending.busy ?? false, <ErrorNote error={sending.error} />)}
    </form>
  );
}

export function OnBehalfOf() {
  return (
    <Field label="On behalf of" hint="Optional. Logged beside your name.">
      <input name="onBehalfOf" autocomplete="off" maxLength={200} />
    </Field>
  );
}
