import { isObject } from "../content/json";
import { asText, Code } from "../ui";
import { asValues, changedNames, valueIn } from "./edits";

const SHORT = 600;
// They reorder or hide text, so what a person approves could differ from what they read.
const INVISIBLE = /(?![\n\t])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}]/gu;

export const revealed = (value: unknown) =>
  asText(value).replace(INVISIBLE, (character) => `\\u{${character.codePointAt(0)!.toString(16)}}`);

const fields = (value: unknown) => (isObject(value) ? Object.entries(value) : undefined);

/** One line that says what a call is about. */
export const summary = (value: unknown) =>
  (fields(value)?.map(([, item]) => item) ?? [value ?? ""])
    .map((item) => revealed(asText(item).slice(0, 120)))
    .join(", ")
    .slice(0, 160);

/** With `whole`, as for a call that waits for an answer, nothing is folded away. */
export function Arguments({ value = {}, whole }: { value: unknown; whole?: boolean }) {
  const named = fields(value);
  if (named?.length === 0) return <p class="muted">No arguments</p>;
  if (!named || (!whole && asText(value).length > SHORT))
    return <Code label="Arguments" text={revealed(value)} whole={whole} />;
  return (
    <dl class="arguments">
      {named.map(([name, item]) => (
        <div key={name}>
          <dt>{revealed(name)}</dt>
          <dd class={typeof item === "string" ? undefined : "literal"}>
            {revealed(item === "" ? '""' : item)}
          </dd>
        </div>
      ))}
    </dl>
  );
}

/** Each argument that an approver changed, as JSON, so that `5` and `"5"` differ. */
export function Changes({ label, ...both }: { before: unknown; after: unknown; label: string }) {
  const [before, after] = [asValues(both.before), asValues(both.after)];
  const shown = (value: unknown) => (value === undefined ? "(left out)" : revealed(JSON.stringify(value)));
  return (
    <div class="changes" role="group" aria-label={label}>
      <p class="field-label">{label}</p>
      <dl class="arguments">
        {changedNames(before, after).map((name) => (
          <div key={name}>
            <dt>{revealed(name)}</dt>
            <dd>
              <del>{shown(valueIn(before, name))}</del> → <ins>{shown(valueIn(after, name))}</ins>
            </dd>
          </div>
        ))}
      </dl>
    </div>
  );
}
