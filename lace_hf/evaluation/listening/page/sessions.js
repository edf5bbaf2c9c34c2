"use strict";

// A session is one rater's progress. Each has its own entry in the browser's storage, so that none replaces another.

const STORAGE_PREFIX = `lace-listen-${TEST.id}-`;

/** This browser's sessions, by rater. Where it refuses to store them, they are only here. */
const sessions = new Map();
let storageWorks = true;

function newSession(name) {
  const bytes = crypto.getRandomValues(new Uint8Array(8));
  const clips = Object.keys(TEST.clips);
  return {
    rater: Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join(""),
    name,
    begun: Date.now(),
    trials: TEST.scales.flatMap((scale) => shuffled(clips).map((clip) => ({ scale, clip, score: null }))),
    position: 0,
    briefed: [],
    revision: 0,
    saves: [],
  };
}

function shuffled(items) {
  const result = [...items];
  for (let last = result.length - 1; last > 0; last--) {
    const other = Math.floor(Math.random() * (last + 1));
    [result[last], result[other]] = [result[other], result[last]];
  }
  return result;
}

const rated = (session) => session.trials.filter(({ score }) => score !== null);
const isFinished = (session) => rated(session).length === session.trials.length;
const isSaved = (session) => session.revision === (session.saves.at(-1)?.revision ?? 0);

// ---- The browser's storage ----

function useStorage(action) {
  try {
    action(localStorage);
  } catch {
    storageWorks = false;
  }
}

/** Take over what other tabs and earlier visits stored, unless this tab has later scores. */
function loadSessions() {
  useStorage((storage) => {
    for (const key of Object.keys(storage).filter((key) => key.startsWith(STORAGE_PREFIX))) {
      const stored = JSON.parse(storage.getItem(key));
      if (stored.revision >= (sessions.get(stored.rater)?.revision ?? 0)) sessions.set(stored.rater, stored);
    }
  });
}

function storeSession(session) {
  sessions.set(session.rater, session);
  useStorage((storage) => storage.setItem(STORAGE_PREFIX + session.rater, JSON.stringify(session)));
}

function removeSession(rater) {
  sessions.delete(rater);
  useStorage((storage) => storage.removeItem(STORAGE_PREFIX + rater));
}

// ---- The file that ratings.py reads ----

/** Each save has a name of its own. A browser renames a download whose name is taken, and does not tell the page. */
function download(session) {
  const { rater, name, revision, saves } = session;
  const ratings = rated(session).map(({ scale, clip, score }) => [scale, clip, score]);
  const checksum = crc32(JSON.stringify([TEST.id, rater, revision, ratings]));
  const file = { format: "lace-listen-ratings", version: 1, test: TEST.id, rater, name, revision, ratings, checksum };
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([JSON.stringify(file)], { type: "application/json" }));
  link.download = `ratings-${rater}-${saves.length + 1}-${isFinished(session) ? "complete" : "partial"}.json`;
  link.click();
  saves.push({ revision, fileName: link.download });
}

/** zlib's CRC-32 of ASCII text. Browsers offer their own hashes only to pages that they count as secure. */
function crc32(text) {
  let crc = -1;
  for (const character of text) {
    crc ^= character.charCodeAt(0);
    for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (crc & 1 ? 0xedb88320 : 0);
  }
  return ~crc >>> 0;
}
