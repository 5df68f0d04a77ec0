import { get } from "../api";
import type { Agent } from "../types";
import { useLoad } from "../ui";

/** The default comes first. */
export const useAgents = () => useLoad(async () => (await get<{ agents: Agent[] }>("/agents")).agents, []);
