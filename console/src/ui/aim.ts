// Pages change by themselves, so a click that was aimed at one button can land on another. This follows
// where each button that acts at once is on the screen. It needs no pointer, so a tap counts like a click.
import { useLayoutEffect, useRef, useState } from "preact/hooks";

const REACTION_MS = 1000;
// A button that moves less than this stays under a pointer that was aimed at it.
const SLACK_PX = 8;
// A change to the page can be followed by a scroll, as when a chat stays at its end.
const SETTLING_FRAMES = 3;
// How long the page may take to show the effect of the user's own command.
const COMMAND_MS = 5000;
const PLACES_KEPT = 200;

/** What a button does, and to what. */
export interface Aim {
  verb: string;
  subject: string;
  /** What should be read before it is used. When that changes, the button waits as if it had moved. */
  news?: string;
  /** It must work as soon as it appears, unless another button was just there. */
  urgent?: boolean;
}

interface Place extends Aim {
  box: DOMRect;
}

interface Target {
  element: Element;
  aim: Aim;
  place?: Place;
  /** Set while it is too new in its place for anyone to have aimed at it. */
  timer?: number;
  /** The same element did something else a moment ago, which misleads the keyboard too. */
  changed?: boolean;
  /** It stands where one that looks the same stood. That is easy to miss, however long ago it was. */
  tookOver?: boolean;
  setSettling(settling: boolean): void;
}

const targets = new Set<Target>();
/** The places that buttons have left. One is `expected` if the user brought that about. */
let vacated: (Place & { time: number; expected: boolean })[] = [];
let expectedUntil = 0;
let framesLeft = 0;

const sameAim = (one: Aim, other: Aim) => one.verb === other.verb && one.subject === other.subject;
const isNear = (one: DOMRect, other: DOMRect) => Math.hypot(one.x - other.x, one.y - other.y) < SLACK_PX;
const overlap = (one: DOMRect, other: DOMRect) =>
  one.left < other.right && other.left < one.right && one.top < other.bottom && other.top < one.bottom;

function vacate(place: Place): void {
  const time = performance.now();
  // One act of the user's explains one change, and not whatever comes after it.
  expectedUntil = Math.min(expectedUntil, time + REACTION_MS / 4);
  if (place.box.bottom > 0 && place.box.top < innerHeight)
    vacated = [...vacated.slice(-PLACES_KEPT), { ...place, time, expected: time < expectedUntil }];
}

function arrive(target: Target, place: Place): void {
  const others = vacated.filter((left) => overlap(left.box, place.box) && !sameAim(left, place));
  target.tookOver ||= others.some((left) => left.verb === place.verb && !left.expected);
  if (place.urgent) {
    target.tookOver = false;
    if (!others.some((left) => performance.now() - left.time < REACTION_MS) && !target.timer) return;
  }
  clearTimeout(target.timer);
  target.setSettling(true);
  target.timer = setTimeout(() => {
    target.timer = target.changed = undefined;
    target.setSettling(false);
  }, REACTION_MS);
}

function measure(): void {
  const arrived: Target[] = [];
  for (const target of targets) {
    const [before, box] = [target.place, target.element.getBoundingClientRect()];
    const same = before && sameAim(before, target.aim) && before.news === target.aim.news;
    if (same && isNear(before.box, box)) continue;
    if (before) vacate(before);
    target.changed ||= before && !same;
    target.place = { ...target.aim, box };
    arrived.push(target);
  }
  for (const target of arrived) arrive(target, target.place!);
}

function measureUntilSettled(): void {
  function frame() {
    measure();
    if (--framesLeft) requestAnimationFrame(frame);
  }
  if (!targets.size) return;
  if (!framesLeft) requestAnimationFrame(frame);
  framesLeft = SETTLING_FRAMES;
}

/** Whoever scrolls moves the buttons on purpose. */
function followScroll(): void {
  if (framesLeft) return;
  vacated = [];
  for (const { place, element } of targets) if (place) place.box = element.getBoundingClientRect();
}

function expectChange(withinMs: number): void {
  expectedUntil = Math.max(expectedUntil, performance.now() + withinMs);
}

const everything = { subtree: true, childList: true, characterData: true, attributes: true };
new MutationObserver((changes) => {
  // A button that comes to rest moves nothing, so a scroll just then is the user's.
  if (changes.some((change) => change.attributeName !== "aria-disabled")) measureUntilSettled();
}).observe(document.body, everything);
addEventListener("resize", measureUntilSettled);
// An image or a font that loads moves what is below it.
document.addEventListener("load", measureUntilSettled, true);
document.fonts.addEventListener("loadingdone", measureUntilSettled);
document.addEventListener("scroll", followScroll, { capture: true, passive: true });
document.addEventListener("submit", () => expectChange(COMMAND_MS), true);
// Nobody aims at where a button was on another page.
addEventListener("hashchange", () => {
  vacated = [];
  expectChange(REACTION_MS);
});
// Another page of a list, another filter, or a form that grows.
document.addEventListener(
  "click",
  ({ target }) =>
    (target as Element).closest("nav, [role=radiogroup], .action-form") && expectChange(REACTION_MS),
  true,
);

/** With no aim, the button takes every click. */
export function useAim(aim?: Aim) {
  const ref = useRef<HTMLButtonElement>(null);
  const target = useRef<Target | undefined>(undefined);
  const [settling, setSettling] = useState(!aim?.urgent);

  useLayoutEffect(() => {
    if (!aim) return;
    const made: Target = (target.current = { element: ref.current!, aim, setSettling });
    targets.add(made);
    measureUntilSettled();
    return () => {
      targets.delete(made);
      target.current = undefined;
      clearTimeout(made.timer);
      if (made.place) vacate(made.place);
    };
  }, [!aim]);
  useLayoutEffect(() => {
    if (!aim) return;
    target.current!.aim = aim;
    measureUntilSettled();
  }, [aim?.verb, aim?.subject, aim?.news]);

  /** Why the click may have been meant for something else, if it may. */
  function doubt(click: MouseEvent): string | undefined {
    if (!target.current) return undefined;
    if (framesLeft) measure();
    const { timer, changed, tookOver } = target.current;
    // A click by keyboard has no detail, and goes to the focus wherever that has moved.
    if (click.detail ? timer || tookOver : timer && changed) {
      // One warning is enough to make the user read the page again.
      for (const each of targets) each.tookOver = false;
      vacated = [];
      return tookOver ? "This has taken the place of another." : "This had only just moved here.";
    }
    expectChange(COMMAND_MS);
    return undefined;
  }

  return { ref, settling: !!aim && settling, doubt };
}
