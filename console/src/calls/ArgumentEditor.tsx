import { useLayoutEffect, useRef } from "preact/hooks";
import { readTools } from "../agents/useAgents";
import { get, sessionPath } from "../api";
import type { GetSessionResponse, PendingAction } from "../types";
import { asText, ErrorNote, Field, Loading, Segments, useAction, useLoad } from "../ui";
import { revealed } from "./Arguments";
import {
  asValues,
  type Edit,
  edited,
  type Parameter,
  parametersOf,
  type Schema,
  shownFor,
  valueIn,
} from "./edits";

/** The tool's parameters as they are now, which after a deploy may not be those that the model was told. */
async function readSchema(sessionId: string, tool: string): Promise<Schema> {
  const { session } = await get<GetSessionResponse>(sessionPath(sessionId));
  const { tools } = await readTools(session.agent);
  const found = tools.find(({ schema, aliases }) => schema.name === tool || aliases?.includes(tool));
  return found?.schema.parameters ?? {};
}

function Control({
  parameter,
  text,
  onChange,
}: {
  parameter: Parameter;
  text: string;
  onChange(text: string): void;
}) {
  const { kind, choices } = parameter;
  const props = {
    value: text,
    onInput: ({ currentTarget }: { currentTarget: { value: string } }) => onChange(currentTarget.value),
  };
  // A number field of the browser's own would round a long number, and change it with the scroll wheel.
  if (kind === "number") return <input {...props} class="mono" inputMode="decimal" autocomplete="off" />;
  if (kind !== "choice")
    return (
      <textarea {...props} class="mono" rows={Math.min(text.split("\n").length, 8)} spellcheck={false} />
    );
  return (
    <select {...props}>
      {[...new Set([...choices, text, ""])].map((choice) => (
        <option key={choice} value={choice}>
          {choice.replace(/^"(.+)"$/, "$1") || "Leave it out"}
        </option>
      ))}
    </select>
  );
}

interface Props {
  sessionId: string;
  action: PendingAction;
  edit: Edit;
  /** It was opened just now, and is not one that was left open earlier. */
  takesFocus: boolean;
  onChange(edit: Edit): void;
}

/** A field for each argument, or all of them as JSON. */
export function ArgumentEditor({ sessionId, action, edit, takesFocus, onChange }: Props) {
  const { data: schema, error } = useLoad(() => readSchema(action.sessionId ?? sessionId, action.tool), []);
  const switching = useAction();
  const box = useRef<HTMLFieldSetElement>(null);
  const ready = !!(schema || error);
  useLayoutEffect(() => {
    if (takesFocus) box.current!.querySelector<HTMLElement>(".field > :last-child")?.focus();
  }, [ready]);
  const given = asValues(action.arguments);
  const parameters = parametersOf(schema ?? {}, given);
  const fields = "fields" in edit && schema?.properties ? edit.fields : undefined;

  function asJson(): string {
    try {
      return "whole" in edit ? edit.whole : asText(edited(given, edit));
    } catch {
      return asText(given);
    }
  }

  async function show(view: string) {
    const values = edited(given, edit);
    if (view === "json") return onChange({ whole: asText(values) });
    const typed = parametersOf(schema!, { ...given, ...values }).flatMap((parameter) => {
      const [before, after] = [valueIn(given, parameter.name), valueIn(values, parameter.name)];
      if (JSON.stringify(before) === JSON.stringify(after)) return [];
      const json = !(parameter.kind === "text" && typeof after === "string");
      return [[parameter.name, { text: json ? (JSON.stringify(after, null, 2) ?? "") : after, json }]];
    });
    onChange({ fields: Object.fromEntries(typed) });
  }

  function field(parameter: Parameter) {
    const { name, kind, hint } = parameter;
    const untouched = shownFor(parameter, valueIn(given, name));
    const typed = valueIn(fields!, name);
    function type(text: string) {
      const others = Object.entries(fields!).filter(([other]) => other !== name);
      const own = text === untouched ? [] : [[name, { text, json: kind !== "text" }]];
      onChange({ fields: Object.fromEntries([...others, ...own]) });
    }
    return (
      <Field key={name} label={revealed(name)} hint={hint}>
        <Control parameter={parameter} text={typed?.text ?? untouched} onChange={type} />
      </Field>
    );
  }

  return (
    <fieldset ref={box} class="stack tight argument-editor" aria-label="Arguments to approve">
      {!ready && <Loading label="Reading the tool's parameters" />}
      {schema?.properties && (
        <Segments
          label="Edit as"
          value={fields ? "fields" : "json"}
          options={[
            { value: "fields", label: "Fields" },
            { value: "json", label: "JSON" },
          ]}
          onChange={(view) => switching.run(() => show(view))}
        />
      )}
      <ErrorNote error={switching.error} />
      {fields && <div class="field-columns">{parameters.map(field)}</div>}
      {ready && !fields && (
        <Field label="Arguments" hint="A JSON object">
          <textarea
            class="mono"
            rows={Math.min(asJson().split("\n").length + 1, 14)}
            spellcheck={false}
            value={asJson()}
            onInput={(event) => onChange({ whole: event.currentTarget.value })}
          />
        </Field>
      )}
    </fieldset>
  );
}
