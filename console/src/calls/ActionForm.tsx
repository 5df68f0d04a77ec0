// The answers to a pending action: approve or deny, give a result, or reconcile.
import { useState } from "preact/hooks";
import { useLacksRole } from "../caller";
import { Facts } from "../judge/figures";
import type { ActionKind, LossCause, PendingAction } from "../types";
import { Button, Field, moment, Segments } from "../ui";
import { Answer, type FormProps, OnBehalfOf } from "./Answer";
import { ApprovalForm } from "./ApprovalForm";
import { SaidSince } from "./SaidSince";

const NEEDS: Record<ActionKind, string> = {
  ACTION_KIND_APPROVAL: "Needs approval",
  ACTION_KIND_EXTERNAL: "Needs a result",
  ACTION_KIND_RECONCILE: "Outcome unknown",
};

export const isQuestion = (action?: PendingAction) => action?.tool === "flow.wait_for_input";

export const needOf = (action: PendingAction) =>
  isQuestion(action) ? "Needs an answer" : NEEDS[action.kind];

export function ActionForm(props: FormProps) {
  const isResult = props.action.kind === "ACTION_KIND_EXTERNAL";
  if (useLacksRole(isResult ? "ROLE_USER" : "ROLE_APPROVER"))
    return (
      <>
        <SaidSince said={props.action.saidSince} />
        <p class="muted">This waits for someone with the role {isResult ? "user" : "approver"}.</p>
      </>
    );
  const Form = {
    ACTION_KIND_APPROVAL: ApprovalForm,
    ACTION_KIND_EXTERNAL: isQuestion(props.action) ? Question : Result,
    ACTION_KIND_RECONCILE: Reconcile,
  }[props.action.kind];
  return <Form key={props.action.requestId} {...props} />;
}

const LOSSES: Record<LossCause, string> = {
  LOSS_CAUSE_CRASH: "The process that ran it crashed, or stopped reporting",
  LOSS_CAUSE_OUTAGE: "Contact with it was lost while the session service or its database was away",
  LOSS_CAUSE_SHUTDOWN: "The tools service was shut down while it ran",
  LOSS_CAUSE_TIMEOUT: "It passed its timeout, and may have gone on",
  LOSS_CAUSE_DISCONNECTED: "The connection to its MCP server broke, or its tool worker fell silent",
  LOSS_CAUSE_INTERRUPT: "It was stopped with its turn",
  LOSS_CAUSE_RESTORE: "It was under way in a backup that has been restored",
};

export const lossInWords = (cause?: LossCause) =>
  cause ? LOSSES[cause] : "A shutdown, a timeout or an outage. The log does not say which";

function Result(props: FormProps) {
  return (
    <Answer {...props} body={(fields) => ({ result: fields.result, isError: "failed" in fields })}>
      {(busy, refusal) => (
        <>
          <Field label="Result" hint="The agent reads it.">
            <textarea name="result" rows={2} required />
          </Field>
          {refusal}
          <div class="row">
            <Button submit kind="primary" busy={busy}>
              Send result
            </Button>
            <label class="check">
              <input type="checkbox" name="failed" /> The tool failed
            </label>
          </div>
        </>
      )}
    </Answer>
  );
}

function Question(props: FormProps) {
  const { expireTime } = props.action;
  return (
    <Answer {...props} body={({ result }) => ({ result })}>
      {(busy, refusal) => (
        <>
          <Field label="Answer" hint={expireTime && `The workflow waits until ${moment(expireTime)}.`}>
            <textarea name="result" rows={2} required />
          </Field>
          {refusal}
          <div class="row">
            <Button submit kind="primary" busy={busy}>
              Send answer
            </Button>
          </div>
        </>
      )}
    </Answer>
  );
}

function Reconcile(props: FormProps) {
  const [outcome, setOutcome] = useState<"worked" | "failed" | "again">();
  const { callId, startTime, lossTime, lossCause } = props.action;
  const when = (time?: string) => time && <time dateTime={time}>{new Date(time).toLocaleString()}</time>;
  const body = ({ result, reason, onBehalfOf }: Record<string, string>) =>
    outcome === "again"
      ? { reason, onBehalfOf, runAgain: true }
      : { reason, onBehalfOf, result, isError: outcome === "failed" };
  return (
    <Answer {...props} route={["reconcile"]} begun={!!outcome} body={body}>
      {(busy, refusal) => (
        <>
          <p>
            This call started and never reported back. Find out what it did, so that it does not happen twice.
          </p>
          <Facts
            facts={{
              "Call id": <code>{callId}</code>,
              Started: when(startTime),
              "Unknown since": when(lossTime),
              Cause: lossInWords(lossCause),
            }}
          />
          <Segments
            label="What happened"
            value={outcome}
            onChange={setOutcome}
            options={[
              { value: "worked", label: "It worked" },
              { value: "failed", label: "It failed" },
              { value: "again", label: "It never ran" },
            ]}
          />
          {outcome && outcome !== "again" && (
            <Field label="Result" hint="The agent reads it.">
              <textarea name="result" rows={2} required />
            </Field>
          )}
          <div class="field-columns">
            <Field label="How you know" hint="Kept in the log.">
              <input name="reason" autocomplete="off" required />
            </Field>
            <OnBehalfOf />
          </div>
          {refusal}
          <div class="row">
            <Button submit kind="primary" busy={busy} disabled={!outcome}>
              {outcome === "again" ? "Run it now" : "Record outcome"}
            </Button>
          </div>
        </>
      )}
    </Answer>
  );
}
