// The composer's controls for images, typed requests and answer schemas.
import { useRef } from "preact/hooks";
import { IMAGE_TYPES } from "../content/images";
import { typedObject } from "../content/json";
import type { Agent } from "../types";
import { asText, Button, Code, Field } from "../ui";
import { Aside } from "./marks";
import type { Extras } from "./useDraft";

/** The fields that they add to a request, or replace in it. */
export const fieldsOf = ({ images, schema, typed }: Extras, text: string) => ({
  ...(images.length > 0 && { images }),
  ...(schema.trim() && { answerSchema: typedObject(schema, "The answer schema") }),
  ...(typed && { text: "", request: typedObject(text, "The request") }),
});

export function AttachButton({ onFiles }: { onFiles(files: File[]): void }) {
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

export function JsonOptions({
  agent,
  extras,
  onChange,
}: {
  agent?: Agent;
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
