"""The UI message stream of Vercel's AI SDK, for `useChat`."""
