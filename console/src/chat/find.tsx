// Brings the words of a search into view, in a chat that was opened from its results.
import { useEffect, useLayoutEffect, useMemo, useState } from "preact/hooks";
import type { Conversation } from "../log/conversation";
import { changeQuery } from "../router";
import { spansOf, wordPatterns } from "../sessions/words";
import type { Entry } from "../types";
import { asText, Button, ErrorNote, Icon, useLoad } from "../ui";
import { readEarlier } from "./useConversation";

/** What a search looked for, and the seq of the entry in which it found that. */
export interface Sought {
  text: string;
  seq: number;
}

const folded = (text: string) => text.normalize("NFKD").replace(/\p{M}/gu, "").normalize();

function textOf({ input, answer, call, goalSet }: Entry): string {
  const parts = [input?.input.text, input?.input.request, answer?.text, goalSet?.objective];
  parts.push(call?.call.arguments, call?.approval?.arguments, call?.result?.text, call?.result?.structured);
  return folded(parts.map((part) => asText(part ?? "")).join("\n"));
}

/** The seqs of the entry that the search found, and of those that have the most of its words. */
function bestMatches(entries: Entry[], sought: Sought): number[] {
  const words = wordPatterns(folded(sought.text)).map((word) => new RegExp(word, "iv"));
  const scores = entries.map(textOf).map((text) => words.filter((word) => word.test(text)).length);
  const best = scores.reduce((most, score) => Math.max(most, score), 1);
  return entries
    .filter(({ seq }, place) => scores[place] === best || seq === sought.seq)
    .map(({ seq }) => seq);
}

export function useFinding(conversation: Conversation, sought: Sought) {
  const { text, seq } = sought;
  const search = useMemo(() => ({ dropped: false }), [conversation, text, seq]);
  useEffect(() => () => void (search.dropped = true), [search]);

  async function readBack(): Promise<number[]> {
    const { transcript } = conversation;
    const lacksIt = () => seq > 0 && !transcript.entries.some((entry) => entry.seq === seq);
    while (!search.dropped && conversation.earlierPageToken && lacksIt()) await readEarlier(conversation);
    return bestMatches(transcript.entries, sought);
  }

  const { data: matches, error } = useLoad<number[]>(async () => (text ? readBack() : []), [search]);
  const [chosen, choose] = useState(seq);
  const current = matches?.includes(chosen) ? chosen : matches?.[0];
  return { text, matches, current, choose, error };
}

/** Where the words stand in the element. */
function rangesOf(element: Element, search: string): Range[] {
  const [spansIn, walker] = [spansOf(search), document.createTreeWalker(element, NodeFilter.SHOW_TEXT)];
  const ranges: Range[] = [];
  for (let node; (node = walker.nextNode());)
    for (const [start, end] of spansIn(node.textContent!)) {
      const range = new Range();
      range.setStart(node, start);
      range.setEnd(node, end);
      ranges.push(range);
    }
  return ranges;
}

/** Shows the current match. `onMove` is told before the thread scrolls. */
export function useShowing({ text, current }: ReturnType<typeof useFinding>, onMove: () => void): void {
  useLayoutEffect(() => {
    const entry = document.querySelector(".entry[aria-current]");
    if (!entry) return;
    const marks = rangesOf(entry, text);
    CSS.highlights?.set("sought", new Highlight(...marks.slice(0, 1000)));
    onMove();
    entry.scrollIntoView({ block: "center" });
    // The entry, and even one paragraph of it, may be taller than the screen.
    const scroller = entry.closest(".chat-scroll")!;
    const [mark, view] = [marks[0]?.getBoundingClientRect(), scroller.getBoundingClientRect()];
    if (mark?.height && (mark.top < view.top || mark.bottom > view.bottom))
      scroller.scrollTop += mark.top - (view.top + view.bottom) / 2;
    return () => void CSS.highlights?.delete("sought");
  }, [text, current]);
}

export function FindBar({ text, matches, current, choose, error }: ReturnType<typeof useFinding>) {
  const place = matches?.indexOf(current!) ?? -1;
  const step = (by: number, label: string, icon: "left" | "right") => (
    <Button
      small
      kind="quiet"
      icon={icon}
      label={label}
      onClick={() => choose(matches!.at((place + by) % matches!.length)!)}
    />
  );
  return (
    <div class="find-bar" role="group" aria-label="Search in this session">
      <Icon name="search" />
      <span class="truncate" role="status">
        {!matches
          ? "Looking for"
          : matches.length
            ? `Match ${place + 1} of ${matches.length} for`
            : "No message here has"}{" "}
        <strong>
          <bdi>{text}</bdi>
        </strong>
      </span>
      {matches && matches.length > 1 && step(-1, "Previous match", "left")}
      {matches && matches.length > 1 && step(1, "Next match", "right")}
      <Button
        small
        kind="quiet"
        icon="close"
        label="Close the search"
        onClick={() => changeQuery({ find: "", at: "" }, true)}
      />
      <ErrorNote error={error} />
    </div>
  );
}
