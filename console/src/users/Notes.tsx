// What agents with memory know about one user.
import { useMemo, useState } from "preact/hooks";
import { command, get, newKey } from "../api";
import { ForRole } from "../caller";
import { Remark } from "../judge/figures";
import { links } from "../router";
import type { ListNotesResponse, ListNoteVersionsResponse, Note } from "../types";
import {
  Button,
  count,
  Dialog,
  Empty,
  ErrorNote,
  Field,
  Loading,
  Pager,
  pageTokenIn,
  TextFilter,
  Time,
  useLoad,
} from "../ui";

const PAGE_SIZE = 25;
const REFRESH_MS = 5000;

const notePath = ({ noteId }: Note) => `/notes/${encodeURIComponent(noteId!)}`;

const Text = ({ note }: { note: Note }) => (
  <div class="written" dir="auto">
    {note.text}
  </div>
);

/** Who wrote this version, and when. */
function Writer({ note: { version, deleted, sessionId, changedBy, updateTime } }: { note: Note }) {
  return (
    <p class="muted">
      Version {version} · {deleted ? "deleted" : "written"} <Time time={updateTime!} /> by{" "}
      {sessionId ? <a href={links.chat(sessionId)}>the agent, in this session</a> : <bdi>{changedBy}</bdi>}
    </p>
  );
}

interface Props {
  note: Note;
  onClose(): void;
}

/** Corrects a note, or without one adds a new one. */
function WriteDialog({ user, note, onClose }: { user: string; note?: Note; onClose(): void }) {
  const [text, setText] = useState(note?.text ?? "");
  const [shared, setShared] = useState(!!note?.shared);
  const key = useMemo(newKey, [text, shared]);
  const save = () =>
    note ? command(notePath(note), { text }, key) : command("/notes", { user, text, shared }, key);
  return (
    <Dialog
      title={note ? "Correct this note" : "Add a note"}
      confirm="Save"
      onConfirm={save}
      onClose={onClose}
    >
      <Field label="Text" hint="One fact, in words that make sense alone.">
        <textarea
          rows={4}
          dir="auto"
          required
          value={text}
          onInput={(event) => setText(event.currentTarget.value)}
        />
      </Field>
      {!note && (
        <label class="check">
          <input
            type="checkbox"
            checked={shared}
            onChange={(event) => setShared(event.currentTarget.checked)}
          />
          Share it with the user
        </label>
      )}
      <p class="muted">
        {shared
          ? "The user can read, correct and delete it."
          : "The user cannot list or change it, but the agent reads it and may repeat it."}
        {note && " The earlier text stays among its versions, until you delete the note."}
      </p>
    </Dialog>
  );
}

function DeleteDialog({ note, onClose }: Props) {
  const remove = () => command(notePath(note), "DELETE");
  return (
    <Dialog title="Delete this note?" confirm="Delete" danger onConfirm={remove} onClose={onClose}>
      <Text note={note} />
      <p class="muted">
        Its text is erased from every version. Sessions that wrote or read it still have it in their logs.
      </p>
    </Dialog>
  );
}

function VersionsDialog({ note, onClose }: Props) {
  const [pageToken, setPageToken] = useState<string>();
  const { data, error, reload } = useLoad(
    () => get<ListNoteVersionsResponse>(`${notePath(note)}/versions`, { pageToken }),
    [pageToken],
  );
  return (
    <Dialog title="This note's versions" dismiss="Close" wide onConfirm={async () => {}} onClose={onClose}>
      <ErrorNote error={error} onRetry={reload} />
      {!data && !error && <Loading />}
      {data && (
        <ol class="card items" aria-label="Versions">
          {data.versions.map((version) => (
            <li key={version.version}>
              <Text note={version} />
              <Writer note={version} />
            </li>
          ))}
        </ol>
      )}
      {(pageToken || data?.nextPageToken) && (
        <Button onClick={() => setPageToken(data?.nextPageToken)}>
          {data?.nextPageToken ? "Older versions" : "Newest versions"}
        </Button>
      )}
    </Dialog>
  );
}

export function Notes({ user, query }: { user: string; query: URLSearchParams }) {
  const [task, setTask] = useState<{ does: "write" | "delete" | "versions"; note?: Note }>();
  const [sought, pageToken] = [query.get("find") ?? "", pageTokenIn(query)];
  const { data, error, reload } = useLoad(
    () => get<ListNotesResponse>("/notes", { user, query: sought, pageSize: PAGE_SIZE, pageToken }),
    [user, sought, pageToken],
    REFRESH_MS,
  );
  const onClose = () => setTask(undefined);
  return (
    <>
      <search class="search-bar notes" aria-label="Notes">
        <TextFilter query={query} name="find" label="Search" placeholder="Words or a question" live />
        <ForRole least="ROLE_USER">
          <Button icon="plus" onClick={() => setTask({ does: "write" })}>
            Add a note…
          </Button>
        </ForRole>
      </search>
      <ErrorNote error={error} onRetry={reload} />
      {!data && !error && <Loading />}
      {data?.wordsOnly && <Remark>The judge's encoder did not answer, so only words were matched.</Remark>}
      {data?.notes.length === 0 && (
        <div class="card">
          {sought && data.total ? (
            <Empty icon="search" title="No note matches" />
          ) : (
            <Empty icon="note" title={data.total ? "No older notes" : "No notes yet"}>
              <p>
                An agent with <code>memory = true</code> keeps notes about its users, and starts their new
                sessions with them.
              </p>
            </Empty>
          )}
        </div>
      )}
      {!!data?.notes.length && (
        <>
          <p class="muted" role="status">
            {count(data.total ?? 0, "note")}
            {sought ? ". The best matches come first, as the agent recalls them." : ", newest first"}
          </p>
          <ul class="card items" aria-label="Notes">
            {data.notes.map((note) => (
              <li key={note.noteId}>
                <Text note={note} />
                <div class="row note-facts">
                  <Writer note={note} />
                  {!note.shared && <span class="muted">Not shared with the user</span>}
                  {note.version! > 1 && (
                    <Button small kind="quiet" onClick={() => setTask({ does: "versions", note })}>
                      Versions
                    </Button>
                  )}
                  <ForRole least="ROLE_USER">
                    <Button small kind="quiet" onClick={() => setTask({ does: "write", note })}>
                      Correct…
                    </Button>
                    <Button small kind="quiet" onClick={() => setTask({ does: "delete", note })}>
                      Delete…
                    </Button>
                  </ForRole>
                </div>
              </li>
            ))}
          </ul>
        </>
      )}
      <Pager query={query} nextToken={data?.nextPageToken} />
      {task?.does === "write" && <WriteDialog user={user} note={task.note} onClose={onClose} />}
      {task?.does === "delete" && <DeleteDialog note={task.note!} onClose={onClose} />}
      {task?.does === "versions" && <VersionsDialog note={task.note!} onClose={onClose} />}
    </>
  );
}
