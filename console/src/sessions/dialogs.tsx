import { useMemo, useState } from "preact/hooks";
import { useAgents } from "../agents/useAgents";
import { ApiError, command, get, newKey, sessionPath } from "../api";
import { summary } from "../calls/Arguments";
import { Remark } from "../judge/figures";
import { go, links } from "../router";
import type { CreateSessionResponse, PreviewDeletionResponse } from "../types";
import { count, Dialog, ErrorNote, Field, Loading, useLoad } from "../ui";
import { METADATA_HINT, typedMetadata } from "./metadata";
import { sessionTitle } from "./title";

export function NewSession({ onClose, ...given }: { user?: string; onClose(): void }) {
  const { data, error, reload } = useAgents();
  const [chosen, setChosen] = useState<string>();
  const [name, setName] = useState("");
  const [user, setUser] = useState(given.user ?? "");
  const [metadata, setMetadata] = useState("");
  const agent = chosen ?? data?.[0]?.name;
  const key = useMemo(newKey, [agent, name, user, metadata]);

  async function create() {
    const { sessionId } = await command<CreateSessionResponse>(
      sessionPath(),
      {
        agent,
        name: name.trim(),
        user: user === given.user ? user : user.trim(),
        metadata: typedMetadata(metadata),
      },
      key,
    );
    go(links.chat(sessionId));
  }

  return (
    <Dialog title="New session" confirm="Start session" onConfirm={create} onClose={onClose}>
      <Field label="Name" hint="Optional. A name in use opens that session.">
        <input
          autocomplete="off"
          maxLength={200}
          value={name}
          onInput={(event) => setName(event.currentTarget.value)}
        />
      </Field>
      <Field label="User" hint="Optional. Your application's id for the person.">
        <input
          autocomplete="off"
          autocapitalize="off"
          maxLength={200}
          value={user}
          onInput={(event) => setUser(event.currentTarget.value)}
        />
      </Field>
      <Field label="Metadata" hint="Optional. Pairs, or a JSON object.">
        <input
          autocomplete="off"
          autocapitalize="off"
          placeholder={METADATA_HINT}
          value={metadata}
          onInput={(event) => setMetadata(event.currentTarget.value)}
        />
      </Field>
      <fieldset class="agents">
        <legend class="field-label">Agent</legend>
        <ErrorNote error={error} onRetry={reload} />
        {!data && !error && <Loading />}
        {data?.map((option) => (
          <label key={option.name}>
            <input
              type="radio"
              name="agent"
              checked={option.name === agent}
              onChange={() => setChosen(option.name)}
            />
            <strong class="truncate">{option.name}</strong>
            <span class="muted truncate">
              {option.decides
                ? "Decision agent"
                : option.isWorkflow
                  ? "Workflow"
                  : option.model && `Model: ${option.model}`}
            </span>
          </label>
        ))}
      </fieldset>
    </Dialog>
  );
}

interface DeleteProps {
  sessionId: string;
  title: string;
  onDeleted?(): void;
  onClose(): void;
}

const REFRESH_MS = 3000;

function Losses({ preview }: { preview: PreviewDeletionResponse }) {
  const { session, descendants = 0, firstDescendants, actions, pendingDeliveries, erasesWorkspace } = preview;
  const unknown = actions.filter(({ kind }) => kind === "ACTION_KIND_RECONCILE");
  const waiting = actions.filter((action) => !unknown.includes(action));
  const queued = session.queuedTurnIds?.length;
  const unnamed = descendants - firstDescendants.length;
  return (
    <>
      {unknown.length > 0 && (
        <Remark tone="warn">
          <strong>{count(unknown.length, "call")} of unknown outcome may have taken effect.</strong> This log
          is the only record of{" "}
          {unknown
            .map(({ tool, arguments: given, callId }) => `${tool} (${summary(given)}; ${callId})`)
            .join(", ")}
          .
        </Remark>
      )}
      <p class="muted">These go too:</p>
      <ul class="losses" aria-label="Also deleted">
        {descendants > 0 && (
          <li>
            {count(descendants, "child session")}, with {descendants === 1 ? "its log" : "their logs"}
            <ul>
              {firstDescendants.map((child) => (
                <li key={child.sessionId}>
                  {child.agent}: <bdi>{sessionTitle(child)}</bdi>
                </li>
              ))}
              {unnamed > 0 && <li>and {unnamed} more</li>}
            </ul>
          </li>
        )}
        {waiting.length > 0 && (
          <li>
            {count(waiting.length, "call")} waiting for an answer:{" "}
            {waiting.map(({ tool }) => tool).join(", ")}
          </li>
        )}
        {/INTERRUPTED|FAILED/.test(session.turnStatus ?? "") && <li>A turn that could be resumed</li>}
        {!!queued && <li>{count(queued, "queued turn")}</li>}
        {!!session.timers && <li>{count(session.timers, "waiting timer")}</li>}
        {session.goal?.status === "GOAL_STATUS_ACTIVE" && <li>Its unfinished goal</li>}
        {!!pendingDeliveries && <li>{count(pendingDeliveries, "webhook notice")} not yet delivered</li>}
        <li>
          {erasesWorkspace
            ? "Its workspace, with every file in it"
            : "Its temporary files, but none in the workspace"}
        </li>
        <li>The judge's decisions in it, and the labels that came from them</li>
      </ul>
    </>
  );
}

export function DeleteSession({ sessionId, title, onDeleted, onClose }: DeleteProps) {
  const [key] = useState(newKey);
  const { data, error, reload } = useLoad(
    () => get<PreviewDeletionResponse>(sessionPath(sessionId, "deletion")),
    [],
    REFRESH_MS,
  );
  const remove = () => command(sessionPath(sessionId), "DELETE", key).then(onDeleted);
  return (
    <Dialog
      title="Delete this session?"
      confirm="Delete"
      danger
      blocked={!data || !!data.obstacle}
      onConfirm={remove}
      onClose={onClose}
    >
      <p class="muted">
        <strong>
          <bdi>{title}</bdi>
        </strong>{" "}
        and its whole log will be gone for good.
      </p>
      {data ? <Losses preview={data} /> : error ? <ErrorNote error={error} onRetry={reload} /> : <Loading />}
      {data?.obstacle && <ErrorNote error={new ApiError("WRONG_STATUS", data.obstacle)} />}
    </Dialog>
  );
}
