import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import { type ApiError, asApiError, commandsSent } from "../api";
import { visible } from "../store";

export interface Loaded<T> {
  data?: T;
  error?: ApiError;
  reload(): void;
}

/** Loads when `inputs` change. With `everyMs`, also that often while the tab is visible, and after each command. */
export function useLoad<T>(
  load: () => Promise<T>,
  inputs: unknown[],
  everyMs?: number | ((data?: T) => number),
): Loaded<T> {
  const [state, setState] = useState<{ data?: T; error?: ApiError; asked?: object }>({});
  // An answer to other inputs is never shown, not even for the one render before the effect runs.
  const asked = useMemo(() => ({}), inputs);
  const reload = useRef(() => {});
  useEffect(() => {
    let latest = 0;
    let timer: number | undefined;
    async function refresh() {
      const mine = ++latest;
      clearTimeout(timer);
      const outcome: typeof state = await load().then(
        (data) => ({ data, error: undefined }),
        (error) => ({ error: asApiError(error) }),
      );
      if (mine !== latest) return;
      setState((before) => ({ ...(before.asked === asked && before), ...outcome, asked }));
      const period = typeof everyMs === "function" ? everyMs(outcome.data) : everyMs;
      if (period) timer = setTimeout(refreshIfVisible, period);
    }
    const refreshIfVisible = () => void (visible.value && refresh());
    const subscriptions = everyMs
      ? [visible, commandsSent].map((store) => store.subscribe(refreshIfVisible))
      : [];
    reload.current = refresh;
    void refresh();
    return () => {
      latest++;
      clearTimeout(timer);
      for (const unsubscribe of subscriptions) unsubscribe();
    };
  }, [asked]);
  const { data, error } = state.asked === asked ? state : {};
  return { data, error, reload: () => reload.current() };
}

/** Runs one piece of work at a time, and keeps its error for display. */
export function useAction() {
  const [state, setState] = useState<{ busy?: boolean; error?: ApiError }>({});
  const running = useRef(false);
  async function run(work: () => Promise<unknown>): Promise<void> {
    if (running.current) return;
    running.current = true;
    setState({ busy: true });
    setState(
      await work().then(
        () => ({}),
        (error) => ({ error: asApiError(error) }),
      ),
    );
    running.current = false;
  }
  return { ...state, run };
}
