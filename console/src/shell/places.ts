// Where the reader was on each page of the tab's history. A browser cannot restore that by itself, since
// it is `main` that scrolls, and its content arrives later.
import type { RefObject } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { personal } from "../personal";
import { links, linkTo, type Route, route } from "../router";

const PLACES_KEPT = 50;
// No button, because the one in its place may act on something else by now.
const RESTORABLE = "a[href], input[name]:not([type=radio]), select[name]";

interface Place {
  visit: string;
  scroll: number;
  focus?: {
    selector: string;
    index: number;
    /** How far down the window it was, if it was in view. */
    top?: number;
  };
}

const places = personal<Place[]>([], "pilothouse.places");

const LISTS: Partial<Record<Route["page"], string>> = {
  sessions: "Back to the sessions",
  user: "Back to the user",
  inbox: "Back to the inbox",
  schedules: "Back to the schedules",
  schedule: "Back to the schedule",
};

/** The list that was shown last, to which a chat leads back. */
export const lastList = personal(
  { href: links.sessions(), label: LISTS.sessions!, visit: "" },
  "pilothouse.list",
);

function focusOn(element: Element, main: HTMLElement): Place["focus"] {
  const attribute = element.hasAttribute("href") ? "href" : "name";
  const selector = `${element.localName}[${attribute}="${CSS.escape(element.getAttribute(attribute)!)}"]`;
  const [{ top }, box] = [element.getBoundingClientRect(), main.getBoundingClientRect()];
  return {
    selector,
    index: [...main.querySelectorAll(selector)].indexOf(element),
    top: top >= box.top && top < box.bottom ? top : undefined,
  };
}

function restore({ scroll, focus }: Place, main: HTMLElement): void {
  main.scrollTop = scroll;
  const element = focus && main.querySelectorAll<HTMLElement>(focus.selector)[focus.index];
  if (!element) return;
  element.focus({ preventScroll: true });
  // Rows above it may have come or gone.
  if (focus.top !== undefined) main.scrollTop += element.getBoundingClientRect().top - focus.top;
}

/** Unless the reader acts first. Returns the function that ends the wait. */
function whenLoaded(main: HTMLElement, then: () => void): () => void {
  const waiting = new AbortController();
  const observer = new MutationObserver(check);
  function stop() {
    waiting.abort();
    observer.disconnect();
  }
  function check() {
    if (main.querySelector(".loading")) return;
    stop();
    then();
  }
  observer.observe(main, { subtree: true, childList: true });
  for (const act of ["wheel", "pointerdown", "keydown"])
    addEventListener(act, stop, { passive: true, signal: waiting.signal });
  check();
  return stop;
}

/** Another filter, or another choice on the page, leaves the view the same, and so the focus where it is. */
function viewOf(at: Route): string {
  const path = at.page === "judge" ? at.page : at.path;
  return JSON.stringify([path, at.query.get("session"), at.query.getAll("page")]);
}

/** Starts a new page at its top, and one that is returned to where it was left. */
export function usePlaces(ref: RefObject<HTMLElement | null>, at: Route, signedIn: boolean): void {
  const shown = useRef<Route | undefined>(undefined);

  useLayoutEffect(() => {
    if (!signedIn) return;
    const [main, before, list] = [ref.current!, shown.current, lastList.value];
    const leadsBack = before?.page === "chat" && linkTo(at) === list.href;
    const placeOf = (visit: string) => places.value.find((each) => each.visit === visit);
    // A chat opens at its end, with the focus in its message box.
    const place = at.page !== "chat" && (placeOf(at.visit) ?? (leadsBack && placeOf(list.visit)));
    if (before && viewOf(before) !== viewOf(at)) {
      main.scrollTop = 0;
      main.focus();
    }
    let restoring = !!place;
    const stopWaiting = whenLoaded(main, () => {
      if (place) restore(place, main);
      restoring = false;
    });

    // Safari gives no focus to a link that is clicked.
    let clicked: Element | null = null;
    function keep() {
      if (restoring && main.querySelector(".loading")) return;
      const active = document.activeElement?.closest(RESTORABLE) ?? clicked;
      const focus = active && main.contains(active) ? focusOn(active, main) : undefined;
      const others = places.value.filter(({ visit }) => visit !== at.visit).slice(-PLACES_KEPT);
      places.set([...others, { visit: at.visit, scroll: main.scrollTop, focus }]);
    }
    const left = new AbortController();
    addEventListener("click", ({ target }) => (clicked = (target as Element).closest("a")), left);
    addEventListener("pagehide", keep, left);
    // The route changes before the page does.
    const unsubscribe = route.subscribe(() => route.value.visit !== at.visit && keep());
    return () => {
      stopWaiting();
      left.abort();
      unsubscribe();
    };
  }, [at.visit, signedIn]);

  useLayoutEffect(() => {
    if (!signedIn) return;
    shown.current = at;
    const label = LISTS[at.page];
    if (label) lastList.set({ href: linkTo(at), label, visit: at.visit });
  }, [at, signedIn]);
}
