// Brings the words of a search into view, in a chat that was opened from its results.
import { useEffect, useLayoutEffect, useState } from "preact/hooks";
import type { Conversation } from "../log/conversation";
import { changeQuery } from "../router";
import type { Entry } from "../types";
import { asText, Button, ErrorNote, Icon, useLoad } from "../ui";
import { readEarlier } from "./useConversation";

const folded = (text: string) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();

const wordsOf = (text: string) => [...new Set(folded(text).match(/[\p{L}\p{N}]+/gu))];

function textOf({ input, answer, call }: Entry): string {
  const parts = [input?.input.text, input?.input.request, answer?.text];
  parts.push(call?.call.arguments, call?.approval?.arguments, call?.result?.text, call?.result?.structured);
  return folded(parts.map((part) => asText(part ?? "")).join("\n"));
}

/** The seqs of the entries that have the most of the words. */
function bestMatches(entries: Entry[], words: string[]): number[] {
  const scores = entries.map(textOf).map((text) => words.filter((word) => text.includes(word)).length);
  const best = scores.reduce((most, score) => Math.max(most, score), 1);
  return entries.filter((_, place) => scores[place] === best).map(({ seq }) => seq);
}

/** Reads back until each word has appeared. */
async function findMatches(conversation: Conversation, words: string[], wanted: () => boolean) {
  const { transcript } = conversation;
  const hasAll = () => words.every((word) => bestMatches(transcript.entries, [word]).length);
  while (wanted() && conversation.earlierPageToken && !hasAll()) await readEarlier(conversation);
  return bestMatches(transcript.entries, words);
}

export function useFinding(conversation: Conversation, text: string) {
  const [search] = useState({ text });
  search.text = text;
  useEffect(() => () => void (search.text = ""), []);
  const { data: matches, error } = useLoad(
    () => findMatches(conversation, wordsOf(text), () => search.text === text),
    [conversation, text],
  );
  const [chosen, choose] = useState<number>();
  const current = matches?.find((seq) => seq === chosen) ?? matches?.[0];
  return { text, matches, current, choose, error };
}

/** Where the words stand in the element. */
function rangesOf(element: Element, text: string): Range[] {
  const words = text.match(/[\p{L}\p{N}\p{M}]+/gu);
  if (!words) return [];
  const pattern = new RegExp(words.join("|"), "giu");
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  const ranges: Range[] = [];
  for (let node; (node = walker.nextNode());)
    for (const { index, 0: word } of node.textContent!.matchAll(pattern)) {
      const range = new Range();
      range.setStart(node, index);
      range.setEnd(node, index + word.length);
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
    // The entry may be taller than the screen.
    marks[0]?.startContainer.parentElement!.scrollIntoView({ block: "nearest" });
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
      onClick={() => choose(matches!.at((place + by) % matches!.length))}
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
        onClick={() => changeQuery({ find: "" }, true)}
      />
      <ErrorNote error={error} />
    </div>
  );
}
