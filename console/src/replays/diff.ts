// Which words of two texts differ.

export type Piece = { text: string; differs: boolean };

// Past this many pairs of words, all between the common start and end is marked.
const MAX_CELLS = 1_000_000;

const wordsOf = (text: string): string[] => text.match(/[\p{L}\p{M}\p{N}_]+|\s+|./gsu) ?? [];

export function diffWords(old: string, next: string): [Piece[], Piece[]] {
  const [a, b] = [wordsOf(old), wordsOf(next)];
  const [keptA, keptB] = [a.map(() => false), b.map(() => false)];
  let [start, endA, endB] = [0, a.length, b.length];
  for (; start < endA && start < endB && a[start] === b[start]; start++) keptA[start] = keptB[start] = true;
  while (endA > start && endB > start && a[endA - 1] === b[endB - 1]) keptA[--endA] = keptB[--endB] = true;
  const [rows, columns] = [endA - start, endB - start];
  if (rows * columns <= MAX_CELLS) {
    // The length of the longest common subsequence from each pair of places on.
    const lengths = new Uint32Array((rows + 1) * (columns + 1));
    const at = (i: number, j: number) => lengths[i * (columns + 1) + j]!;
    for (let i = rows - 1; i >= 0; i--)
      for (let j = columns - 1; j >= 0; j--)
        lengths[i * (columns + 1) + j] =
          a[start + i] === b[start + j] ? at(i + 1, j + 1) + 1 : Math.max(at(i + 1, j), at(i, j + 1));
    for (let i = 0, j = 0; i < rows && j < columns;)
      if (a[start + i] === b[start + j]) keptA[start + i++] = keptB[start + j++] = true;
      else if (at(i + 1, j) >= at(i, j + 1)) i++;
      else j++;
  }
  return [pieces(a, keptA), pieces(b, keptB)];
}

function pieces(words: string[], kept: boolean[]): Piece[] {
  const joined: Piece[] = [];
  words.forEach((text, place) => {
    // A space between two changed words belongs to the change.
    const isGap = !text.trim() && kept[place - 1] === false && kept[place + 1] === false;
    const [differs, last] = [!kept[place] || isGap, joined.at(-1)];
    if (last?.differs === differs) last.text += text;
    else joined.push({ text, differs });
  });
  return joined;
}
