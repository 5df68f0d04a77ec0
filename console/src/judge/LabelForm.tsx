// What a person needs to label one decision: what was judged, the question, and its possible answers.
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { get, post } from "../api";
import { useLacksRole } from "../caller";
import { links } from "../router";
import type { GuardedCommand, JudgeDecision, ListDecisionsResponse, UnlabelledDecision } from "../types";
import { asText, Badge, classes, Code, ErrorNote, Field, useAction, useLoad } from "../ui";
import { Remark } from "./figures";
import { gist, percent } from "./format";

/** Lists and the two kinds of sample give decisions in different messages. This is their one shape. */
export interface Item {
  decisionId: string;
  link: string;
  question: string;
  text: string;
  command?: GuardedCommand;
  /** All that was judged, when that is more than the text. */
  state?: unknown;
  labels: string[];
  descriptions: Map<string, string>;
  probabilities: Map<string, number>;
  pick?: string;
}

export const ACTION_QUESTION = {
  question: "Which action does this message call for?",
  descriptions: new Map([["none", "No action fits."]]),
};

const GUARD_SIDES = new Map([
  ["true", "safe"],
  ["false", "unsafe"],
]);

export function toItem(found: UnlabelledDecision): Item {
  const { sessionId, turnId, decision, labels = [], pick } = found;
  const question = found.question as
    { instructions?: unknown; criteria?: Record<string, unknown> } | undefined;
  const named = (name: string) => (decision.gate === "GATE_GUARD" && GUARD_SIDES.get(name)) || name;
  const criteria = Object.entries(question?.criteria ?? {});
  const text = gist(decision);
  return {
    decisionId: decision.decisionId,
    link: links.trace(sessionId, turnId),
    question: asText(question?.instructions ?? `Which value does this mean ${decision.reason ?? ""}?`),
    text,
    command: decision.command,
    state: text === asText(decision.state ?? "") ? undefined : decision.state,
    labels,
    descriptions: new Map(criteria.map(([name, meaning]) => [named(name), asText(meaning ?? "")])),
    probabilities: new Map(Object.entries(decision.probabilities ?? {})),
    pick,
    ...(decision.gate === "GATE_ACTION" && ACTION_QUESTION),
  };
}

export const saveLabel = (decisionId: string, label: string) =>
  post("/judge/feedback", { decisionId, label });

const hasParts = (command?: GuardedCommand) => command?.worst && (command.before || command.after);

/** A command is shown whole, with its worst part marked. */
export function JudgedText({ text, command }: Pick<Item, "text" | "command">) {
  if (!command || !hasParts(command)) return <>{text}</>;
  return (
    <>
      {command.before}
      <mark class="worst-part">{command.worst}</mark>
      {command.after}
    </>
  );
}

export function Judged({ item }: { item: Pick<Item, "text" | "command" | "state"> }) {
  const { text, command, state } = item;
  const box = useRef<HTMLQuoteElement>(null);
  // In a long script the marked part may be out of sight.
  useLayoutEffect(() => {
    box.current!.scrollTop = (box.current!.querySelector("mark")?.offsetTop ?? 0) - 48;
  }, [text]);
  const asJudged = command && (state as { command?: string } | undefined)?.command;
  return (
    <div class="stack tight">
      <blockquote
        ref={box}
        class={classes("label-text", (command || state !== undefined) && "exact")}
        dir={command ? "ltr" : "auto"}
        tabIndex={0}
      >
        {text ? <JudgedText text={text} command={command} /> : "What was judged was not kept."}
      </blockquote>
      {asJudged && asJudged !== text && (
        <p class="muted label-note">
          {hasParts(command) && "The marked part is the one that the guard thought worst. "}A label is for{" "}
          <code>{asJudged}</code> alone.
        </p>
      )}
      {state !== undefined && (
        <details>
          <summary class="muted">All that the judge saw</summary>
          <Code label="State" text={asText(state)} />
        </details>
      )}
    </div>
  );
}

const NUMBERED = 9;

interface OptionsProps {
  item: Item;
  given?: string;
  onLabel(label: string): void;
  /** With it, the keyboard labels too. It gets the other keys, and says whether it used one. */
  onKey?(key: string): boolean;
}

export function LabelOptions({ item, given, onLabel, onKey }: OptionsProps) {
  const [search, setSearch] = useState("");
  const finder = useRef<HTMLInputElement>(null);
  const shown = offered(item, search, given);

  useLayoutEffect(() => {
    setSearch("");
    finder.current?.blur();
  }, [item.decisionId]);

  useLayoutEffect(() => {
    if (!onKey) return;
    function press(event: KeyboardEvent) {
      // A key that is held down would label decisions that nobody has read.
      if (event.repeat || event.ctrlKey || event.metaKey || event.altKey || event.target === finder.current)
        return;
      const key = event.key.toLowerCase();
      const label = key === "y" ? item.pick : /^[1-9]$/.test(key) ? shown[Number(key) - 1] : undefined;
      if (label) onLabel(label);
      else if (key === "/" && finder.current) finder.current.focus();
      else if (!onKey!(key)) return;
      event.preventDefault();
    }
    addEventListener("keydown", press);
    return () => removeEventListener("keydown", press);
  });

  return (
    <>
      <h2 class="label-question">{item.question}</h2>
      {item.labels.length > NUMBERED && (
        <Field
          label="Find a label"
          hint={`among ${item.labels.length}; press ${onKey ? "/ to search, and " : ""}Enter to take the first`}
        >
          <input
            ref={finder}
            value={search}
            onInput={(event) => setSearch(event.currentTarget.value)}
            onKeyDown={(event) => {
              if (event.key === "Enter" && search && shown[0]) onLabel(shown[0]);
              if (event.key === "Escape") event.currentTarget.blur();
            }}
          />
        </Field>
      )}
      <div class="label-options" role="group" aria-label="Labels">
        {shown.map((label, place) => (
          <button
            key={label}
            type="button"
            class={classes(label === item.pick && "picked")}
            aria-pressed={label === given}
            aria-keyshortcuts={onKey && `${place + 1}`}
            onClick={(event) => event.detail < 2 && onLabel(label)}
          >
            {onKey && <kbd aria-hidden="true">{place + 1}</kbd>}
            <span class="label-name">
              <strong>{label}</strong> <span class="muted">{item.descriptions.get(label)}</span>
            </span>
            {label === item.pick && (
              <Badge tone="accent">Judge {percent(item.probabilities.get(label))}</Badge>
            )}
          </button>
        ))}
        {shown.length === 0 && <p class="muted">No label has that in its name.</p>}
      </div>
    </>
  );
}

/** A few labels keep their order, and so their keys. Of many, the best matches come first, or else the likeliest. */
function offered({ labels, probabilities }: Item, search: string, given?: string): string[] {
  if (labels.length <= NUMBERED) return labels;
  const sought = search.trim().toLowerCase();
  const rank = (label: string) => (label.toLowerCase() === sought ? 2 : (probabilities.get(label) ?? 0));
  const best = labels
    .filter((label) => label.toLowerCase().includes(sought))
    .sort((first, second) => rank(second) - rank(first))
    .slice(0, NUMBERED);
  return given && !sought && !best.includes(given) ? best.with(-1, given) : best;
}

/** Labels one decision, or corrects its label. To someone who may not, it only shows the label. */
export function LabelForm({ stored, onSaved }: { stored: UnlabelledDecision; onSaved(label: string): void }) {
  const { decision, feedback, whyNoLabels } = stored;
  const saving = useAction();
  const mayOnlyRead = useLacksRole("ROLE_APPROVER");
  if (whyNoLabels) return <Remark>This decision takes no label, since {whyNoLabels}.</Remark>;
  const standing = feedback ? `Labelled ${feedback}.` : "It has no label.";
  if (mayOnlyRead) return <p class="muted">{standing} Labelling takes an approver's key.</p>;
  const save = (label: string) =>
    saving.run(() => saveLabel(decision.decisionId, label).then(() => onSaved(label)));
  return (
    <div class="stack tight">
      <LabelOptions item={toItem(stored)} given={feedback} onLabel={save} />
      <p class="muted label-note" role="status">
        {saving.busy
          ? "Saving…"
          : `${standing} Choose ${feedback ? "another to correct it" : "the right one"}.`}
      </p>
      <ErrorNote error={saving.error} />
    </div>
  );
}

const ARRIVAL_MS = 2000;

/** For a decision that is known from a session's log. The judge gets its own copy a moment later. */
export function LoggedLabel({ decision: { decisionId } }: { decision: JudgeDecision }) {
  const { data, error, reload } = useLoad(
    () => get<ListDecisionsResponse>("/judge/decisions", { decisionId }),
    [decisionId],
    (found) => (found && !found.decisions?.length ? ARRIVAL_MS : 0),
  );
  if (!data) return <ErrorNote error={error} onRetry={reload} />;
  const stored = data.decisions?.[0];
  if (stored) return <LabelForm stored={stored} onSaved={reload} />;
  return (
    <p class="muted">
      It cannot be labelled, since the judge does not have it. A decision takes a moment to arrive, and is
      kept for 90 days.
    </p>
  );
}
