const RING = "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18";

// Strokes on a 24-unit grid.
const PATHS = {
  helm: "M12 5.5a6.5 6.5 0 1 0 0 13 6.5 6.5 0 0 0 0-13M12 10.2a1.8 1.8 0 1 0 0 3.6 1.8 1.8 0 0 0 0-3.6M12 2v8m0 4v8M3.3 7l7 4m3.4 2 7 4M3.3 17l7-4m3.4-2 7-4",
  chat: "M6 4h12a3 3 0 0 1 3 3v7a3 3 0 0 1-3 3h-7l-5 4v-4a3 3 0 0 1-3-3V7a3 3 0 0 1 3-3",
  inbox: "M3 13l3-8h12l3 8v5a2 2 0 0 1-2 2H5a2 2 0 0 1-2-2zm0 0h5l1.5 3h5l1.5-3h5",
  scales: "M12 3v17m-4 0h8M5 7h14M5 7l-3 7a3.2 3.2 0 0 0 6 0zm14 0-3 7a3.2 3.2 0 0 0 6 0z",
  trace: "M4 6h8M8 12h9M13 18h7",
  plus: "M12 5v14M5 12h14",
  check: "M5 12.5l4.5 4.5L19 7",
  close: "M6 6l12 12M18 6 6 18",
  left: "M14.5 6l-6 6 6 6",
  right: "M9.5 6l6 6-6 6",
  down: "M12 5v14m-6-6 6 6 6-6",
  send: "M12 19V5m-6 6 6-6 6 6",
  stop: "M8 6h8a2 2 0 0 1 2 2v8a2 2 0 0 1-2 2H8a2 2 0 0 1-2-2V8a2 2 0 0 1 2-2",
  play: "M8 5l11 7-11 7z",
  pause: "M9 6v12m6-12v12",
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13M10 11v5m4-5v5",
  copy: "M11 9h7a2 2 0 0 1 2 2v7a2 2 0 0 1-2 2h-7a2 2 0 0 1-2-2v-7a2 2 0 0 1 2-2M5 15a2 2 0 0 1-1-2V6a2 2 0 0 1 2-2h7a2 2 0 0 1 2 1",
  tool: "M5 4h14a2 2 0 0 1 2 2v12a2 2 0 0 1-2 2H5a2 2 0 0 1-2-2V6a2 2 0 0 1 2-2m2.5 5 3 3-3 3m5.5 0h4",
  shield: "M12 3l8 3v6c0 4.5-3.5 7.5-8 9-4.5-1.5-8-4.5-8-9V6zm-3 9 2.2 2.2L15 10",
  alert: "M12 4l9.5 16h-19zm0 6v4.5m0 2.7v.1",
  info: `${RING}m0 8v5.5m0-8.7v.1`,
  clock: `${RING}m0 4v5l3 2`,
  calendar: "M6 5h12a2 2 0 0 1 2 2v11a2 2 0 0 1-2 2H6a2 2 0 0 1-2-2V7a2 2 0 0 1 2-2m-2 5h16M8 3v4m8-4v4",
  ban: `${RING}M5.7 5.7l12.6 12.6`,
  contrast: `${RING}v18m0-13h7.5M12 12h9m-9 4h7.5`,
  sun: "M12 8a4 4 0 1 0 0 8 4 4 0 0 0 0-8m0-5.5v2m0 15v2M2.5 12h2m15 0h2M5.3 5.3l1.4 1.4m10.6 10.6 1.4 1.4m0-13.4-1.4 1.4M6.7 17.3l-1.4 1.4",
  moon: "M20 14.5A8.5 8.5 0 0 1 9.5 4 8.5 8.5 0 1 0 20 14.5",
  exit: "M10 4H6a2 2 0 0 0-2 2v12a2 2 0 0 0 2 2h4m0-8h10m-4-4 4 4-4 4",
  steer: "M5 20v-6a5 5 0 0 1 5-5h10m-4-4 4 4-4 4",
  queue: "M4 6h16M4 12h16M4 18h8m6-2.5v5M15.5 18h5",
  note: "M7 3h7l5 5v11a2 2 0 0 1-2 2H7a2 2 0 0 1-2-2V5a2 2 0 0 1 2-2m7 0v5h5M9 13h6m-6 4h4",
  refresh: "M20 12a8 8 0 1 1-2.5-5.8L20 8.5M20 4v4.5h-4.5",
  more: "M5 11.2a.8.8 0 1 0 0 1.6.8.8 0 0 0 0-1.6m7 0a.8.8 0 1 0 0 1.6.8.8 0 0 0 0-1.6m7 0a.8.8 0 1 0 0 1.6.8.8 0 0 0 0-1.6",
  image:
    "M5 4h14a2 2 0 0 1 2 2v12a2 2 0 0 1-2 2H5a2 2 0 0 1-2-2V6a2 2 0 0 1 2-2m-2 13 6-6 5 5 2-2 5 5M16 8.5v.1",
  braces:
    "M9 4C7 4 6 5 6 7v2c0 2-1 3-2.5 3C5 12 6 13 6 15v2c0 2 1 3 3 3m6-16c2 0 3 1 3 3v2c0 2 1 3 2.5 3-1.5 0-2.5 1-2.5 3v2c0 2-1 3-3 3",
  flag: "M5 21V4h14l-3 4.5 3 4.5H5",
  gauge: "M5.5 19a9 9 0 1 1 13 0M12 13l4-5",
  shrink: "M4 12h16M12 2v6m-3-3 3 3 3-3m-3 17v-6m-3 3 3-3 3 3",
  fork: "M12 21v-7L5 7m7 7 7-7M5 11V6h5m9 5V6h-5",
  family: "M9 3h6v5H9zM3 16h6v5H3zm12 0h6v5h-6zM12 8v4m-6 4v-4h12v4",
  download: "M12 4v11m-5-5 5 5 5-5M4 20h16",
  upload: "M12 15V4M7 9l5-5 5 5M4 20h16",
  bell: "M6 10a6 6 0 0 1 12 0v4l2 3H4l2-3zm4 10h4",
  search: "M10.5 4a6.5 6.5 0 1 0 0 13 6.5 6.5 0 0 0 0-13m4.7 11.2L20 20",
  filter: "M4 7h16M7 12h10m-7 5h4",
  user: "M12 4a4 4 0 1 0 0 8 4 4 0 0 0 0-8M4.5 20.5a8 8 0 0 1 15 0",
  key: "M8 12a4 4 0 1 0 0 8 4 4 0 0 0 0-8m3 1 9-9m-3.5 3.5 3 3",
  chart: "M4 20h16M7 16v-5m5 5V5m5 11V9",
  edit: "M4 20l1-4.5L16.5 4 20 7.5 8.5 19zM14 6.5l3.5 3.5",
  spinner: "M12 3a9 9 0 1 1-9 9",
};

export type IconName = keyof typeof PATHS;

export function Icon({ name }: { name: IconName }) {
  return (
    <svg class={`icon icon-${name}`} viewBox="0 0 24 24" aria-hidden="true">
      <path d={PATHS[name]} />
    </svg>
  );
}
