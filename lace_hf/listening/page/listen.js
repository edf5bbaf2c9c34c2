"use strict";

// test.js defines TEST: its `id`, its `scales`, and `clips`, which gives each clip's `reference` and the `seconds`
// that must be heard before it can be rated.

const SCALES = {
  mos: {
    title: "Naturalness",
    briefing:
      "You will hear one clip at a time. Rate how natural it sounds: how much like a good recording of a real " +
      "person. Do not judge what is said, or whether you like the voice.",
    question: "How natural does this speech sound?",
    labels: ["Bad", "Poor", "Fair", "Good", "Excellent"],
  },
  smos: {
    title: "Speaker similarity",
    briefing:
      "You will hear a reference, and then a clip. Rate how much the clip's voice is like that of the reference. " +
      "Do not judge the words, or the quality of the sound.",
    question: "How similar are the two voices?",
    labels: ["Not at all similar", "Slightly similar", "Moderately similar", "Very similar", "The same voice"],
    hasReference: true,
  },
};
const STORAGE_KEY = `lace-listen-${TEST.id}`;
const SHOW_SCORE_MS = 250;

const $ = (id) => document.getElementById(id);
const clips = Object.keys(TEST.clips);
const scoreButtons = [...$("scores").children];

// ---- One rater's progress ----

let session = load();

function newSession(name) {
  const bytes = crypto.getRandomValues(new Uint8Array(8));
  return {
    rater: Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join(""),
    name,
    trials: TEST.scales.flatMap((scale) => shuffled(clips).map((clip) => ({ scale, clip, score: null }))),
    position: 0,
    briefed: [],
    revision: 0,
    savedRevision: null,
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

function load() {
  try {
    return JSON.parse(localStorage.getItem(STORAGE_KEY));
  } catch {
    return null;
  }
}

function store() {
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(session));
  } catch {
    $("unstored").hidden = false;
  }
}

const currentTrial = () => session?.trials[session.position];
const hasReference = (trial) => Boolean(SCALES[trial.scale].hasReference);
const isSaved = () => session.savedRevision === session.revision;

// ---- Playing ----

// One element plays everything: once a tap has started it, phones let it go on to the next clip.
const audio = new Audio();
const heard = new Set();
let player = null;

function play(button, clip) {
  stop();
  player = button;
  button.classList.add("playing");
  $("unplayable").hidden = true;
  audio.src = `audio/${clip}.wav`;
  audio.play().catch((error) => {
    if (error.name === "NotAllowedError") stop();
  });
}

function stop() {
  audio.pause();
  player?.classList.remove("playing");
  player?.style.removeProperty("--played");
  player = null;
}

const playClip = () => play($("play-clip"), currentTrial().clip);
const playReference = () => play($("play-reference"), TEST.clips[currentTrial().clip].reference);

audio.addEventListener("timeupdate", () => {
  if (!player || !audio.duration) return;
  player.style.setProperty("--played", `${(100 * audio.currentTime) / audio.duration}%`);
  if (player === $("play-clip") && audio.currentTime >= TEST.clips[currentTrial().clip].seconds) markHeard(player);
});

audio.addEventListener("ended", () => {
  const finished = player;
  stop();
  if (!finished || finished === $("play-example")) return;
  markHeard(finished);
  if (finished === $("play-reference") && !heard.has($("play-clip"))) playClip();
});

audio.addEventListener("error", () => {
  stop();
  $("unplayable").hidden = false;
});

function markHeard(button) {
  if (heard.has(button)) return;
  heard.add(button);
  showScores();
}

/** The player that must be heard before the trial can be rated, if any. */
function unheard(trial) {
  const needed = hasReference(trial) ? [$("play-reference"), $("play-clip")] : [$("play-clip")];
  return trial.score === null ? needed.find((button) => !heard.has(button)) : undefined;
}

// ---- Screens ----

let advancing = null;

function show({ autoplay = false } = {}) {
  stop();
  heard.clear();
  clearTimeout(advancing);
  const trial = currentTrial();
  if (!session) {
    showScreen("welcome", "play-example");
  } else if (!trial) {
    showEnd();
  } else if (!session.briefed.includes(trial.scale)) {
    showBriefing(trial.scale);
  } else {
    showTrial(trial);
    if (autoplay) unheard(trial)?.click();
  }
}

function showScreen(id, focus) {
  for (const section of document.querySelectorAll("section")) section.hidden = section.id !== id;
  $(focus).focus({ preventScroll: true });
}

function showBriefing(scale) {
  const parts = TEST.scales.length;
  $("part").textContent = parts > 1 ? `Part ${TEST.scales.indexOf(scale) + 1} of ${parts}` : "";
  $("briefing-title").textContent = SCALES[scale].title;
  $("briefing-text").textContent = SCALES[scale].briefing;
  showScreen("briefing", "continue");
}

function showTrial(trial) {
  $("count").textContent = `${SCALES[trial.scale].title} · ${session.position + 1} of ${session.trials.length}`;
  $("progress").max = session.trials.length;
  $("progress").value = session.position;
  $("question").textContent = SCALES[trial.scale].question;
  $("play-reference").hidden = !hasReference(trial);
  $("back").disabled = session.position === 0;
  $("next").disabled = trial.score === null;
  showScores();
  showScreen("trial", hasReference(trial) ? "play-reference" : "play-clip");
}

function showScores() {
  const trial = currentTrial();
  const waiting = unheard(trial);
  const what = waiting === $("play-reference") ? "reference" : "clip";
  $("hint").textContent = waiting ? `Listen to the whole ${what} first.` : "Choose a score, or listen again.";
  for (const button of scoreButtons) {
    button.lastElementChild.textContent = SCALES[trial.scale].labels[button.value - 1];
    button.setAttribute("aria-disabled", Boolean(waiting));
    button.setAttribute("aria-pressed", trial.score === Number(button.value));
  }
}

function showEnd() {
  $("saved").textContent = isSaved() ? `Look for ${fileName()} among your downloads.` : "";
  $("restart").disabled = !isSaved();
  showScreen("end", "save");
}

// ---- What a rater does ----

function rate(score) {
  const trial = currentTrial();
  if (unheard(trial)) return;
  trial.score = score;
  session.revision += 1;
  store();
  showScores();
  clearTimeout(advancing);
  advancing = setTimeout(() => move(1), SHOW_SCORE_MS);
}

function move(step) {
  session.position += step;
  store();
  show({ autoplay: true });
}

const fileName = () => `ratings-${session.rater}.json`;

/** Download the file that ratings.py reads. */
function save() {
  const { rater, name, revision, trials } = session;
  const ratings = trials.filter(({ score }) => score !== null).map(({ scale, clip, score }) => [scale, clip, score]);
  const checksum = crc32(JSON.stringify([TEST.id, rater, revision, ratings]));
  const file = { format: "lace-listen-ratings", version: 1, test: TEST.id, rater, name, revision, ratings, checksum };
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([JSON.stringify(file)], { type: "application/json" }));
  link.download = fileName();
  link.click();
  session.savedRevision = revision;
  store();
  if (!currentTrial()) showEnd();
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

const onClick = (id, action) => $(id).addEventListener("click", action);
const onToggle = (id, start) => onClick(id, () => (player === $(id) ? stop() : start()));

onToggle("play-example", () => play($("play-example"), shuffled(clips)[0]));
onToggle("play-reference", playReference);
onToggle("play-clip", playClip);
onClick("back", () => move(-1));
onClick("review", () => move(-1));
onClick("next", () => move(1));
onClick("save", save);
onClick("save-early", save);
for (const button of scoreButtons) button.addEventListener("click", () => rate(Number(button.value)));

$("begin").addEventListener("submit", (event) => {
  event.preventDefault();
  session = newSession($("name").value.trim());
  $("begin").reset();
  store();
  show();
});

onClick("continue", () => {
  session.briefed.push(currentTrial().scale);
  store();
  show({ autoplay: true });
});

onClick("restart", () => {
  if (!confirm(`This clears your ratings from this browser. Do you have the file ${fileName()}?`)) return;
  session = null;
  store();
  show();
});

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
  // The code serves keyboards whose digits need Shift.
  const key = event.code.match(/^Digit(\d)$/)?.[1] ?? event.key.toLowerCase();
  const shortcuts = { p: ["play-clip"], r: ["play-reference"], arrowleft: ["back", "review"], arrowright: ["next"] };
  const buttons = shortcuts[key]?.map($) ?? scoreButtons.filter((button) => button.value === key);
  const visible = buttons.find((button) => button.offsetParent !== null);
  if (!visible) return;
  event.preventDefault();
  visible.click();
});

// A second tab follows the first, so that neither undoes the other's ratings.
window.addEventListener("storage", (event) => {
  if (event.key !== STORAGE_KEY) return;
  session = load();
  show();
});

window.addEventListener("beforeunload", (event) => {
  if (!$("unstored").hidden && session?.revision && !isSaved()) event.preventDefault();
});

/** Listening time, and two seconds to choose each score. A reference is taken to be as long as its clip. */
function minutes() {
  const once = clips.reduce((sum, clip) => sum + TEST.clips[clip].seconds, 0);
  const each = TEST.scales.map((scale) => (hasReference({ scale }) ? 2 : 1) * once + 2 * clips.length);
  return Math.ceil(each.reduce((sum, seconds) => sum + seconds) / 60);
}

$("size").textContent = `${clips.length * TEST.scales.length} scores from 1 to 5. That takes about ${minutes()} min`;
$("unloaded").remove();
show();
