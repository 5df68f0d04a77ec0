import { useMemo, useState } from "preact/hooks";
import { useAgents } from "../agents/useAgents";
import { command, newKey, sessionPath } from "../api";
import { go, links } from "../router";
import { Dialog, ErrorNote, Field, Loading } from "../ui";

export function NewSession({ onClose }: { onClose(): void }) {
  const { data, error, reload } = useAgents();
  const [chosen, setChosen] = useState<string>();
  const [name, setName] = useState("");
  const agent = chosen ?? data?.[0]?.name;
  const key = useMemo(newKey, [agent, name]);

  async function create() {
    const { sessionId } = await command<{ sessionId: string }>(
      sessionPath(),
      { agent, name: name.trim() },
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
              {option.decides ? "Decision agent" : option.model && `Model: ${option.model}`}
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

export function DeleteSession({ sessionId, title, onDeleted, onClose }: DeleteProps) {
  const [key] = useState(newKey);
  const remove = () => command(sessionPath(sessionId), "DELETE", key).then(onDeleted);
  return (
    <Dialog title="Delete this session?" confirm="Delete" danger onConfirm={remove} onClose={onClose}>
      <p class="muted">
        <strong>
          <bdi>{title}</bdi>
        </strong>{" "}
        and its whole log will be gone for good.
      </p>
    </Dialog>
  );
}
