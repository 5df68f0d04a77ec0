import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { ApiError, commandsSent, get, KEEPS_NUMBERS, sessionPath } from "../api";
import { useKept } from "../personal";
import type { ListPendingResponse } from "../types";
import { Button, Field } from "../ui";
import { Answer, type FormProps, OnBehalfOf } from "./Answer";
import { ArgumentEditor } from "./ArgumentEditor";
import { Changes } from "./Arguments";
import { asValues, changedNames, type Edit, edited, type Values } from "./edits";
import { SaidSince } from "./SaidSince";

/** The arguments to send: nothing if they are the model's, and null while the edit cannot be read. */
function changedBy(given: Values, edit: Edit | null): Values | null | undefined {
  try {
    const values = edit ? edited(given, edit) : given;
    return changedNames(given, values).length ? values : undefined;
  } catch {
    return null;
  }
}

export function ApprovalForm(props: FormProps) {
  const { expireTime, requestId, saidSince } = props.action;
  const [denying, setDenying] = useState(false);
  // An approver may go to read the chat, and come back to the inbox.
  const [edit, keep] = useKept<Edit | null>(`pilothouse.edit.${requestId}`, null, Boolean);
  const [toggled, setToggled] = useState(false);
  const warnedOf = useRef("");
  const reason = useRef<HTMLInputElement>(null);
  useLayoutEffect(() => void (denying && reason.current?.focus()), [denying]);
  const given = asValues(props.action.arguments);
  const changed = changedBy(given, edit);
  const aim = (verb: string) =>
    denying ? undefined : { verb, subject: requestId, news: `${saidSince ?? ""}` };

  /** The page may be some seconds behind, and the user may have taken the request back in those. */
  async function check() {
    if (edit) edited(given, edit);
    const path = sessionPath(props.sessionId, "actions");
    // If this fails, sending the answer will say why.
    const { actions } = await get<ListPendingResponse>(path).catch(() => ({ actions: [] }));
    const now = actions.find((each) => each.requestId === requestId)?.saidSince;
    if (!now || `${now}` === `${saidSince}` || `${now}` === warnedOf.current) return;
    warnedOf.current = `${now}`;
    commandsSent.set(commandsSent.value + 1);
    throw new ApiError(
      "WRONG_STATUS",
      "The user has said something new, so nothing was approved.",
      "Read it, then answer.",
    );
  }

  function toggleEditing() {
    setToggled(true);
    keep((open) => (open ? null : { fields: {} }));
  }

  // Enter would otherwise approve the call as soon as one value is typed.
  function stopEnter(event: KeyboardEvent) {
    const { target, key, isComposing } = event;
    if (denying || key !== "Enter" || isComposing || !(target instanceof HTMLInputElement)) return;
    event.preventDefault();
    target.form!.querySelector<HTMLElement>("[type=submit]")!.focus();
  }

  return (
    <Answer
      {...props}
      begun={denying || changed !== undefined}
      body={({ reason, onBehalfOf }) => ({
        approved: !denying,
        reason,
        onBehalfOf,
        arguments: denying ? undefined : (changed ?? undefined),
      })}
      check={denying ? undefined : check}
      onSent={() => keep(() => null)}
    >
      {(busy, refusal) => (
        <>
          {(edit || denying) && (
            <div class="action-form" onKeyDown={stopEnter}>
              {edit && !denying && (
                <ArgumentEditor
                  {...props}
                  edit={edit}
                  takesFocus={toggled}
                  onChange={(made) => keep(() => made)}
                />
              )}
              <div class="field-columns">
                <Field label="Reason" hint="Optional. The agent may repeat it to the user.">
                  <input ref={reason} name="reason" autocomplete="off" />
                </Field>
                <OnBehalfOf />
              </div>
              {changed && !denying && <Changes before={given} after={changed} label="Your changes" />}
            </div>
          )}
          <SaidSince said={saidSince} />
          {refusal}
          <div class="row">
            <Button
              submit
              aim={aim("approve")}
              kind={denying ? "danger" : "primary"}
              icon={denying ? "ban" : "check"}
              busy={busy}
            >
              {denying ? "Deny" : changed === undefined ? "Approve" : "Approve with changes"}
            </Button>
            <Button aim={aim("deny")} disabled={busy} onClick={() => setDenying(!denying)}>
              {denying ? "Back" : "Deny…"}
            </Button>
            {!denying && KEEPS_NUMBERS && (
              <Button
                kind="quiet"
                icon={edit ? "close" : "edit"}
                once
                disabled={busy}
                onClick={toggleEditing}
              >
                {edit ? "Discard changes" : "Change…"}
              </Button>
            )}
            {expireTime && <span class="muted">Expires {new Date(expireTime).toLocaleString()}</span>}
          </div>
        </>
      )}
    </Answer>
  );
}
