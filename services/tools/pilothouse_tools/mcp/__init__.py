"""Tools from MCP servers. The SDK is slow to import, so only `server` and what it imports load it."""
