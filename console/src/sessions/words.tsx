// The words of a search, to show where a session has them. Which sessions have them is the server's to say.

// These scripts put no spaces between words, so a phrase in them may stand anywhere.
const UNSPACED = ["Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar"]
  .map((script) => String.raw`\p{scx=${script}}`)
  .join("");
const ANY_LETTER = String.raw`[\p{L}\p{N}\p{M}]`;
const LETTER = `[${ANY_LETTER}--[${UNSPACED}]]`;
const WORD = new RegExp(`(${LETTER}+)|[${ANY_LETTER}&&[${UNSPACED}]]+`, "gv");

/** A pattern for each word. A word has only letters and digits, so it needs no escaping. */
export const wordPatterns = (search: string) =>
  [...search.matchAll(WORD)].map(([word, spaced]) => (spaced ? `(?<!${LETTER})${word}(?!${LETTER})` : word));

/** Where any of the words stands in the text. */
export function spansOf(search: string): (text: string) => [start: number, end: number][] {
  const pattern = new RegExp(wordPatterns(search).join("|") || "(?!)", "giv");
  return (text) => [...text.matchAll(pattern)].map(({ index, 0: word }) => [index, index + word.length]);
}

export function Marked({ text, search }: { text: string; search: string }) {
  const cuts = [0, ...spansOf(search)(text).flat()];
  const parts = cuts.map((cut, place) => text.slice(cut, cuts[place + 1]));
  return <>{parts.map((part, place) => (place % 2 ? <mark key={place}>{part}</mark> : part))}</>;
}
