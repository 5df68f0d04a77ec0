import { useState } from "preact/hooks";
import { ForRole } from "../caller";
import { links } from "../router";
import { Button, Page } from "../ui";
import { ImportDialog } from "./copies";
import { NewSession } from "./dialogs";
import { SessionList } from "./SessionList";

/** With a parent, that session's children. */
export function SessionsPage({
  query,
  parentSessionId,
}: {
  query: URLSearchParams;
  parentSessionId?: string;
}) {
  const [creating, setCreating] = useState(false);
  const [importing, setImporting] = useState(false);
  return (
    <Page
      title={parentSessionId ? "Child sessions" : "Sessions"}
      back={parentSessionId ? { href: links.chat(parentSessionId), label: "Parent session" } : undefined}
      subtitle="By latest activity"
      actions={
        !parentSessionId && (
          <ForRole least="ROLE_USER">
            <Button kind="primary" icon="plus" onClick={() => setCreating(true)}>
              New session
            </Button>
            <ForRole least="ROLE_ADMIN">
              <Button icon="upload" label="Import a session" onClick={() => setImporting(true)} />
            </ForRole>
          </ForRole>
        )
      }
    >
      <SessionList query={query} parentSessionId={parentSessionId} />
      {creating && <NewSession onClose={() => setCreating(false)} />}
      {importing && <ImportDialog onClose={() => setImporting(false)} />}
    </Page>
  );
}
