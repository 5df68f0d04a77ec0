import { get } from "../api";
import type { ListAgentsResponse, ListAgentToolsResponse } from "../types";
import { useLoad } from "../ui";

/** The default comes first. */
export const useAgents = () => useLoad(async () => (await get<ListAgentsResponse>("/agents")).agents, []);

/** For a filter. */
export const useAgentOptions = () =>
  useAgents().data?.map(({ name }): [string, string] => [name, name]) ?? [];

export const readTools = (agent: string) =>
  get<ListAgentToolsResponse>(`/agents/${encodeURIComponent(agent)}/tools`);
